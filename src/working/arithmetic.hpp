#pragma once

#include <cstddef>
#include <cstdint>

#include "core/combination.hpp"

namespace repliq::detail {

/// How a reduction adds up a dtype.
enum class Arithmetic { none, floating, integer };

constexpr Arithmetic arithmetic_of(DType dtype) {
  switch (dtype) {
    case DType::f16:
    case DType::bf16:
    case DType::f32:
    case DType::f64:
    case DType::c64:
      return Arithmetic::floating;
    case DType::u8:
    case DType::i8:
    case DType::u16:
    case DType::i16:
    case DType::u32:
    case DType::i32:
    case DType::u64:
    case DType::i64:
      return Arithmetic::integer;
    default:
      return Arithmetic::none;
  }
}

/// The dtype that a broadcast gives every array: one byte wide, and with no arithmetic.
inline constexpr DType opaque_bytes = DType::boolean;

/// Holds any weighted sum of 64-bit integers whose weights add up to less than 2^63.
__extension__ using WideInteger = __int128;

/// The size of an element of a sum that is not finished.
constexpr std::size_t partial_sum_bytes(DType dtype) {
  if (dtype == opaque_bytes) return 1;
  return arithmetic_of(dtype) == Arithmetic::integer ? sizeof(WideInteger)
                                                     : bits(sum_dtype(dtype)) / 8;
}

/// What one source is multiplied by.
struct Factor {
  double of_floats = 0;
  /// The sum is divided afterwards, by a divisor that all sources share.
  std::uint64_t of_integers = 0;

  friend bool operator==(const Factor&, const Factor&) = default;
};

}  // namespace repliq::detail
