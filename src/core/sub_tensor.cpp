#include "core/sub_tensor.hpp"

#include "core/array_access.hpp"
#include "core/fail.hpp"

namespace repliq::detail {

SubTensorLayout::SubTensorLayout(const Array& array, const Dims& kept, bool keep_unit_dims) {
  if (!array) reject("no array was given");
  std::vector<bool> is_kept(array.shape().size(), kept.empty());
  for (const std::int64_t dim : kept) is_kept[ArrayAccess::axis(array, dim)] = true;

  const Strides steps = array.strides();
  std::vector<std::int64_t> extents;
  for (std::size_t dim = 0; dim < is_kept.size(); ++dim) {
    const std::int64_t extent = array.shape()[dim];
    if (is_kept[dim] || keep_unit_dims) {
      shape.push_back(is_kept[dim] ? extent : 1);
      strides.push_back(steps[dim]);
    }
    if (!is_kept[dim] && extent != 1) {
      iterated.push_back({extent, steps[dim]});
      extents.push_back(extent);
    }
  }
  count = element_count(extents);
}

std::int64_t SubTensorLayout::offset_of(std::int64_t index) const noexcept {
  std::int64_t offset = 0;
  for (std::size_t at = iterated.size(); at-- > 0;) {
    const Axis& axis = iterated[at];
    offset += index % axis.extent * axis.stride;
    index /= axis.extent;
  }
  return offset;
}

void SubTensorLayout::write_offsets(std::int64_t* offsets) const noexcept {
  if (count == 0) return;
  offsets[0] = 0;
  // Each axis repeats the offsets of those inside it, one stride further each time.
  std::int64_t inner = 1;
  for (std::size_t at = iterated.size(); at-- > 0;) {
    const Axis& axis = iterated[at];
    const std::int64_t outer = inner * axis.extent;
    for (std::int64_t i = inner; i < outer; ++i) offsets[i] = offsets[i - inner] + axis.stride;
    inner = outer;
  }
}

}  // namespace repliq::detail
