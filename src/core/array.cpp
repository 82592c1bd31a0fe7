#include <numeric>
#include <vector>

#include <repliq/array.hpp>

#include "core/array_access.hpp"
#include "core/byte_layout.hpp"
#include "core/expiry.hpp"
#include "core/fail.hpp"
#include "core/sub_tensor.hpp"

namespace repliq {
namespace {

using detail::describe;
using detail::reject;

std::vector<std::int64_t> editable(const Dims& dims) { return {dims.begin(), dims.end()}; }

}  // namespace

Array Array::borrow(void* data, DType dtype, Shape shape, Device device, Strides strides) {
  if (!strides.empty() && strides.size() != shape.size()) {
    reject("strides {} do not go with shape {}", to_string(strides), to_string(shape));
  }
  Array array;
  array.data_ = static_cast<std::byte*>(data);
  array.device_ = device;
  array.dtype_ = dtype;
  array.writable_ = true;
  array.present_ = true;
  array.set_layout(std::move(shape), std::move(strides));
  if (data == nullptr && array.bytes_ > 0) reject("{} has a null pointer", describe(array));
  return array;
}

Array Array::borrow(const void* data, DType dtype, Shape shape, Device device, Strides strides) {
  Array array =
      borrow(const_cast<void*>(data), dtype, std::move(shape), device, std::move(strides));
  array.writable_ = false;
  return array;
}

bool Array::valid() const noexcept { return expiry_ == nullptr || !expiry_->expired(); }

void Array::require_valid() const {
  if (!valid()) detail::fail(ErrorCode::expired, "{} {}", describe(*this), expiry_->cause());
}

Strides Array::strides() const {
  if (!contiguous()) return strides_;
  // Any strides describe an empty array, and its other extents may overflow.
  std::vector<std::int64_t> strides(shape_.size(), 1);
  for (std::size_t dim = shape_.size(); bytes_ > 0 && dim-- > 1;) {
    strides[dim - 1] = strides[dim] * shape_[dim];
  }
  return strides;
}

void* Array::mutable_data() const {
  if (!writable_) reject("{} is read-only; change a clone of it", describe(*this));
  return const_cast<void*>(data());
}

Array Array::slice(int dim, std::int64_t begin, std::int64_t end, std::int64_t step) const {
  const std::size_t along = axis(dim);
  if (begin < 0 || begin > end || end > shape_[along] || step < 1) {
    reject("cannot slice {}:{}:{} along dimension {} of {}", begin, end, step, dim,
           describe(*this));
  }
  auto shape = editable(shape_);
  auto steps = editable(strides());
  const std::int64_t first = begin * steps[along];
  shape[along] = begin == end ? 0 : (end - begin - 1) / step + 1;
  if (shape[along] > 1) steps[along] *= step;
  return view(first, shape, steps);
}

Array Array::select(int dim, std::int64_t index) const {
  const std::size_t along = axis(dim);
  if (index < 0 || index >= shape_[along]) {
    reject("index {} is outside dimension {} of {}", index, dim, describe(*this));
  }
  auto shape = editable(shape_);
  auto steps = editable(strides());
  const std::int64_t first = index * steps[along];
  shape.erase(shape.begin() + static_cast<std::ptrdiff_t>(along));
  steps.erase(steps.begin() + static_cast<std::ptrdiff_t>(along));
  return view(first, shape, steps);
}

Array Array::transpose(int dim_a, int dim_b) const {
  std::vector<std::int64_t> order(shape_.size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[axis(dim_a)], order[axis(dim_b)]);
  return permute(order);
}

Array Array::permute(const Dims& order) const {
  const Strides old_steps = strides();
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> steps;
  std::vector<bool> taken(shape_.size());
  for (const std::int64_t dim : order) {
    const std::size_t from = axis(dim);
    if (taken[from]) break;
    taken[from] = true;
    shape.push_back(shape_[from]);
    steps.push_back(old_steps[from]);
  }
  if (order.size() != shape_.size() || shape.size() != shape_.size()) {
    reject("{} does not list each dimension of {} once", to_string(order), describe(*this));
  }
  return view(0, shape, steps);
}

Array Array::reshape(Shape shape) const {
  if (!contiguous()) reject("cannot reshape a strided {}; clone it first", describe(*this));
  if (element_count(shape) != elements()) {
    reject("cannot reshape {} to {}", describe(*this), to_string(shape));
  }
  return view(0, std::move(shape), {});
}

Array Array::sub_tensor(const Dims& kept, std::int64_t index) const {
  const detail::SubTensorLayout layout(*this, kept, false);
  if (index < 0 || index >= layout.count) {
    reject("there is no sub-tensor {} of {} along {}: it has {}", index, describe(*this),
           to_string(kept), layout.count);
  }
  return view(layout.offset_of(index), layout.shape, layout.strides);
}

std::int64_t Array::sub_tensor_count(const Dims& kept) const {
  return detail::SubTensorLayout(*this, kept, false).count;
}

Array Array::view(std::int64_t first_element, Shape shape, Strides strides) const {
  if (!present_) reject("cannot take a view of no array");
  Array result = *this;
  result.owner_ = false;
  result.set_layout(std::move(shape), std::move(strides));
  if (result.bytes_ == 0) return result;
  const std::int64_t first_bit = first_element * static_cast<std::int64_t>(bits(dtype_));
  if (first_bit % 8 != 0) reject("this view of {} would start inside a byte", describe(*this));
  result.data_ += first_bit / 8;
  return result;
}

void Array::set_layout(Shape shape, Strides strides) {
  bytes_ = byte_size(dtype_, shape);
  const bool strided =
      !strides.empty() && !detail::byte_layout(dtype_, shape, strides).axes.empty();
  strides_ = strided ? std::move(strides) : Strides{};
  shape_ = std::move(shape);
}

std::size_t Array::axis(std::int64_t dim) const {
  const auto count = static_cast<std::int64_t>(shape_.size());
  if (dim < -count || dim >= count) reject("{} has no dimension {}", describe(*this), dim);
  return static_cast<std::size_t>(dim < 0 ? dim + count : dim);
}

void Array::require_host_values(DType dtype) const {
  if (dtype != dtype_) reject("cannot read {} as {}", describe(*this), to_string(dtype));
  if (!device_.is_host()) {
    reject("{} is on {}; clone it to the host first", describe(*this), to_string(device_));
  }
  if (!contiguous()) reject("{} is strided; clone it first", describe(*this));
}

}  // namespace repliq
