#include <repliq/shape.hpp>

#include "core/fail.hpp"

namespace repliq {

std::int64_t element_count(const Shape& shape) {
  std::int64_t count = 1;
  bool empty = false;
  bool overflow = false;
  for (const std::int64_t extent : shape) {
    if (extent < 0) detail::reject("shape {} has a negative extent", to_string(shape));
    empty |= extent == 0;
    overflow |= __builtin_mul_overflow(count, extent, &count);
  }
  if (empty) return 0;
  if (overflow) detail::reject("the size of shape {} overflows 64 bits", to_string(shape));
  return count;
}

std::size_t byte_size(DType dtype, const Shape& shape) {
  std::size_t total_bits = 0;
  if (__builtin_mul_overflow(element_count(shape), bits(dtype), &total_bits)) {
    detail::reject("the size of {}{} overflows 64 bits", to_string(dtype), to_string(shape));
  }
  if (total_bits % 8 != 0) {
    detail::reject("{}{} is not a whole number of bytes", to_string(dtype), to_string(shape));
  }
  return total_bits / 8;
}

std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (const std::int64_t value : dims) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(value);
  }
  return text + "]";
}

}  // namespace repliq
