#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <repliq/array.hpp>

#include "core/byte_axis.hpp"

namespace repliq::detail {

/// Where an array's bytes lie: contiguous runs, repeated along as few axes as possible.
struct ByteLayout {
  using Axis = ByteAxis;

  std::size_t run_bytes = 0;
  /// Innermost first, with strides in bytes. Empty for a contiguous array.
  std::vector<Axis> axes;
};

/// Throws if the strides overflow, or split a byte of a sub-byte dtype.
ByteLayout byte_layout(DType dtype, const Shape& shape, const Strides& strides);

inline ByteLayout byte_layout(const Array& array) {
  if (array.contiguous()) return {array.bytes(), {}};
  return byte_layout(array.dtype(), array.shape(), array.strides());
}

}  // namespace repliq::detail
