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

inline constexpr std::uint32_t float_infinity = 0x7f800000;
/// The difference between the exponent biases of f32 and f16, in place.
inline constexpr std::uint32_t half_rebias = (127 - 15) << 23;

template <class T>
REPLIQ_HOST_DEVICE auto widen(T value) {
  if constexpr (std::is_same_v<T, BFloat>) {
    return same_bits<float>(std::uint32_t{value.bits} << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    const std::int32_t magnitude = value.bits & 0x7fff;
    const auto tiny = same_bits<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const std::uint32_t normal = (magnitude << 13) + (magnitude < 0x7c00 ? 1 : 2) * half_rebias;
    return same_bits<float>((magnitude < 0x400 ? tiny : normal) | (value.bits & 0x8000U) << 16);
  } else {
    return value;
  }
}

/// Rounds to nearest, ties to even.
template <class T, class Sum>
REPLIQ_HOST_DEVICE T narrow(Sum sum) {
  if constexpr (std::is_class_v<T>) {
    const auto bits = same_bits<std::uint32_t>(sum);
    const std::uint32_t magnitude = bits & 0x7fffffff;
    std::uint32_t rounded = (magnitude + 0x7fff + (magnitude >> 16 & 1)) >> 16;
    if constexpr (std::is_same_v<T, Half>) {
      // In the sum with 0.5, the last place is that of a subnormal half.
      const std::uint32_t tiny =
          same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) & 0x7ff;
      const std::uint32_t normal = (magnitude - half_rebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
      rounded = magnitude < half_rebias + (1 << 23) ? tiny : normal < 0x7c00 ? normal : 0x7c00;
    }
    return T::of((magnitude > float_infinity ? 0x7fff : rounded) | (bits >> 16 & 0x8000));
  } else {
    return sum;
  }
}

inline constexpr std::size_t vector_bytes = 16;

/// Elements that a GPU thread loads or stores with one instruction.
template <class T, int count>
struct alignas(sizeof(T) * count) Lanes {
  T lane[count];  // NOLINT(modernize-avoid-c-arrays)
};

/// As many elements as make one vector of the wider type.
template <class A, class B>
inline constexpr int vector_lanes = vector_bytes / (sizeof(A) > sizeof(B) ? sizeof(A) : sizeof(B));

}  // namespace repliq::detail
