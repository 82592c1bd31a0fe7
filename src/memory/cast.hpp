#pragma once

#include <vector>

#include "memory/pools.hpp"

// Conversions between floats that need little memory beside their operands.
namespace repliq::detail {

inline bool is_castable(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::f32 || dtype == DType::f64;
}

/// Views that have the array's values in order, none of which is over `bytes` in either dtype.
/// Arrays of one shape, cast between the same two dtypes, are split alike.
std::vector<Array> split_for_cast(const Array& array, DType other, std::size_t bytes);

/// A new array on the same device, for `stream`.
Array cast_values(Pools& pools, const Array& values, DType dtype, Stream stream);

/// Casts on the target's device, a stretch of `stretch_bytes` at a time. The source may lie
/// anywhere.
void cast_into(Pools& pools, const Array& target, const Array& source, std::size_t stretch_bytes,
               Stream stream);

}  // namespace repliq::detail
