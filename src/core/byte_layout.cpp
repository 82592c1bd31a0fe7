#include "core/byte_layout.hpp"

#include "core/fail.hpp"

namespace repliq::detail {

ByteLayout byte_layout(DType dtype, const Shape& shape, const Strides& strides) {
  if (byte_size(dtype, shape) == 0) return {};
  const auto refuse = [&](std::string_view fault) {
    reject("strides {} of {}{} {}", to_string(strides), to_string(dtype), to_string(shape), fault);
  };

  // Work in bits, so that sub-byte elements merge into runs like any others.
  const auto element_bits = static_cast<std::int64_t>(bits(dtype));
  std::vector<ByteLayout::Axis> axes{{element_bits, 1}};
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    std::int64_t stride = 0;
    std::int64_t span = 0;
    if (__builtin_mul_overflow(strides[dim], element_bits, &stride) ||
        __builtin_mul_overflow(stride, shape[dim], &span)) {
      refuse("overflow 64 bits");
    }
    if (stride == axes.back().count * axes.back().stride) {
      axes.back().count *= shape[dim];
    } else {
      axes.push_back({shape[dim], stride});
    }
  }

  const auto whole_bytes = [&](std::int64_t bit_count) {
    if (bit_count % 8 != 0) refuse("split a byte");
    return bit_count / 8;
  };
  ByteLayout layout{static_cast<std::size_t>(whole_bytes(axes.front().count)),
                    {axes.begin() + 1, axes.end()}};
  for (ByteLayout::Axis& axis : layout.axes) axis.stride = whole_bytes(axis.stride);
  return layout;
}

}  // namespace repliq::detail
