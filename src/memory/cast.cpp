#include "memory/cast.hpp"

#include <algorithm>

#include "memory/array_copy.hpp"
#include "memory/elementwise.hpp"
#include "memory/new_array.hpp"

namespace repliq::detail {
namespace {

void split_into_stretches(const Array& array, std::int64_t most, std::vector<Array>& stretches) {
  if (array.elements() <= most) return stretches.push_back(array);
  const std::int64_t rows = array.shape()[0];
  const std::int64_t step = most / (array.elements() / rows);
  for (std::int64_t row = 0; row < rows; row += std::max<std::int64_t>(step, 1)) {
    split_into_stretches(
        step > 0 ? array.slice(0, row, std::min(rows, row + step)) : array.select(0, row), most,
        stretches);
  }
}

}  // namespace

std::vector<Array> split_for_cast(const Array& array, DType other, std::size_t bytes) {
  std::vector<Array> stretches;
  const std::size_t width = std::max(bits(array.dtype()), bits(other)) / 8;
  split_into_stretches(array, static_cast<std::int64_t>(bytes / width), stretches);
  return stretches;
}

Array cast_values(Pools& pools, const Array& values, DType dtype, Stream stream) {
  Array result = allocate_array(pools, dtype, values.shape(), {values.device(), stream}, {});
  convert_array(pools, result, values, stream);
  return result;
}

void cast_into(Pools& pools, const Array& target, const Array& source, std::size_t stretch_bytes,
               Stream stream) {
  const std::vector<Array> targets = split_for_cast(target, source.dtype(), stretch_bytes);
  const bool is_there = source.device() == target.device() ||
                        (source.device().is_host() && target.device().is_host());
  for (std::size_t index = 0;
       Array values : split_for_cast(source, target.dtype(), stretch_bytes)) {
    if (!is_there) {
      const Array near =
          allocate_array(pools, values.dtype(), values.shape(), {target.device(), stream}, {});
      copy_array(pools, near, values, stream);
      values = near;
    }
    convert_array(pools, targets[index++], values, stream);
  }
}

}  // namespace repliq::detail
