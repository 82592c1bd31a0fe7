#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <repliq/dtype.hpp>

#include "core/host_device.hpp"

// Elements as numbers, with the same results on the host and on GPUs.
namespace repliq::detail {

template <class To, class From>
REPLIQ_HOST_DEVICE To same_bits(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

/// A 16-bit float with a sign, `15 - fraction_bits` bits of exponent, and a fraction.
template <int fraction_bits>
struct ShortFloat {
  static constexpr int bias = (1 << (14 - fraction_bits)) - 1;
  static constexpr std::uint64_t infinity = 0x7fff >> fraction_bits << fraction_bits;

  /// Rounds to nearest, ties to even.
  REPLIQ_HOST_DEVICE static ShortFloat from(double value) {
    const auto wide = same_bits<std::uint64_t>(value);
    const std::uint64_t sign = wide >> 63 << 15;
    if (value != value) return of(sign | infinity | 1U << (fraction_bits - 1));
    const int exponent = static_cast<int>(wide >> 52 & 0x7ff) - 1023 + bias;
    const int dropped = 52 - fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    if (dropped > 53) return of(sign);
    const std::uint64_t digits = (wide << 12 >> 12) | std::uint64_t{1} << 52;
    const std::uint64_t rounded =
        (digits + (std::uint64_t{1} << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
    // The leading digit, and any carry, add to the exponent.
    const std::uint64_t magnitude =
        rounded + (static_cast<std::uint64_t>(exponent < 1 ? 0 : exponent - 1) << fraction_bits);
    return of(sign | (magnitude < infinity ? magnitude : infinity));
  }

  REPLIQ_HOST_DEVICE double value() const {
    const std::uint64_t sign = std::uint64_t{bits} >> 15 << 63;
    const std::uint64_t rest = static_cast<std::uint64_t>(bits & 0x7fff) << (52 - fraction_bits);
    if ((bits & infinity) == infinity) return same_bits<double>(sign | 0x7ffULL << 52 | rest);
    // Multiplying by a power of two corrects the bias, for subnormal numbers too.
    return same_bits<double>(sign | rest) * same_bits<double>(std::uint64_t{2046 - bias} << 52);
  }

  REPLIQ_HOST_DEVICE static ShortFloat of(std::uint64_t bits) {
    return {static_cast<std::uint16_t>(bits)};
  }

  std::uint16_t bits;
};

using Half = ShortFloat<10>;
using BFloat = ShortFloat<7>;

/// Calls `visit` with a value of the type of `dtype`, and says whether it has one.
template <class Visit>
REPLIQ_HOST_DEVICE bool with_type(DType dtype, Visit visit) {
  // clang-format off
  switch (dtype) {
    case DType::boolean: visit(bool{}); return true;
    case DType::u8: visit(std::uint8_t{}); return true;
    case DType::i8: visit(std::int8_t{}); return true;
    case DType::u16: visit(std::uint16_t{}); return true;
    case DType::i16: visit(std::int16_t{}); return true;
    case DType::u32: visit(std::uint32_t{}); return true;
    case DType::i32: visit(std::int32_t{}); return true;
    case DType::u64: visit(std::uint64_t{}); return true;
    case DType::i64: visit(std::int64_t{}); return true;
    case DType::f16: visit(Half{}); return true;
    case DType::bf16: visit(BFloat{}); return true;
    case DType::f32: visit(float{}); return true;
    case DType::f64: visit(double{}); return true;
    default: return false;
  }
  // clang-format on
}

REPLIQ_HOST_DEVICE inline bool is_numeric(DType dtype) {
  return with_type(dtype, [](auto /*value*/) {});
}

/// As static_cast, but a float saturates in an integer, where NaN becomes 0.
template <class To, class From>
REPLIQ_HOST_DEVICE To number_cast(From value) {
  if constexpr (std::is_same_v<From, To>) {
    return value;
  } else if constexpr (std::is_class_v<From>) {
    return number_cast<To>(value.value());
  } else if constexpr (std::is_class_v<To>) {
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

/// Converts the elements first, first + step, and so on.
REPLIQ_HOST_DEVICE inline void convert_elements(const Conversion& job, std::int64_t first,
                                                std::int64_t step) {
  with_type(job.source_dtype, [&](auto from) {
    // Any byte but 0 is true, which C++ does not let a bool hold.
    constexpr bool is_flag = std::is_same_v<decltype(from), bool>;
    using From = std::conditional_t<is_flag, std::uint8_t, decltype(from)>;
    const auto* source = reinterpret_cast<const From*>(job.source);
    with_type(job.target_dtype, [&](auto to) {
      auto* target = reinterpret_cast<decltype(to)*>(job.target);
      for (std::int64_t i = first; i < job.count; i += step) {
        target[i] = number_cast<decltype(to)>(number_cast<decltype(from)>(source[i]));
      }
    });
  });
}

}  // namespace repliq::detail
