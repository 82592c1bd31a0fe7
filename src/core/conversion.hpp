#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/elements.hpp"

// Conversions between numeric dtypes, with the same results on the host and on GPUs.
namespace repliq::detail {

/// As static_cast, but a float saturates in an integer, where NaN becomes 0.
template <class To, class From>
REPLIQ_HOST_DEVICE To number_cast(From value) {
  if constexpr (std::is_same_v<From, To>) {
    return value;
  } else if constexpr (std::is_class_v<From>) {
    return number_cast<To>(widen(value));
  } else if constexpr (std::is_class_v<To> && (sizeof(From) <= 2 || std::is_same_v<From, float>)) {
    return narrow<To>(static_cast<float>(value));
  } else if constexpr (std::is_class_v<To>) {
    // By way of f32, these would be rounded twice.
    return To::from(static_cast<double>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    constexpr auto most = static_cast<To>(~0ULL >> (64 - 8 * sizeof(To) + std::is_signed_v<To>));
    constexpr auto least = static_cast<To>(~most);
    if (value != value) return 0;  // NOLINT(misc-redundant-expression)
    if (value >= static_cast<From>(most)) return most;
    return value <= static_cast<From>(least) ? least : static_cast<To>(value);
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): it is a number.
  }
}

/// Contiguous elements of numeric dtypes, each aligned to its size.
struct Conversion {
  std::byte* target;
  DType target_dtype;
  const std::byte* source;
  DType source_dtype;
  std::int64_t count;
};

/// What one of `threads` does of a conversion.
REPLIQ_HOST_DEVICE inline void convert_elements(const Conversion& job, std::int64_t thread,
                                                std::int64_t threads) {
  const std::uintptr_t addresses =
      reinterpret_cast<std::uintptr_t>(job.source) | reinterpret_cast<std::uintptr_t>(job.target);
  with_type(job.source_dtype, [&](auto from) {
    // Any byte but 0 is true, which C++ does not let a bool hold.
    constexpr bool is_flag = std::is_same_v<decltype(from), bool>;
    using From = std::conditional_t<is_flag, std::uint8_t, decltype(from)>;
    with_type(job.target_dtype, [&](auto to) {
      using To = decltype(to);
      const auto convert = [](From value) {
        return number_cast<To>(number_cast<decltype(from)>(value));
      };
      constexpr int lanes = vector_lanes<From, To>;
      const std::int64_t vectors = addresses % vector_bytes == 0 ? job.count / lanes : 0;
      for (std::int64_t i = thread; i < vectors; i += threads) {
        const auto given = reinterpret_cast<const Lanes<From, lanes>*>(job.source)[i];
        Lanes<To, lanes> result;
        for (int lane = 0; lane < lanes; ++lane) result.lane[lane] = convert(given.lane[lane]);
        reinterpret_cast<Lanes<To, lanes>*>(job.target)[i] = result;
      }
      for (std::int64_t i = vectors * lanes + thread; i < job.count; i += threads)
        reinterpret_cast<To*>(job.target)[i] =
            convert(reinterpret_cast<const From*>(job.source)[i]);
    });
  });
}

}  // namespace repliq::detail
