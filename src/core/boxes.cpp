#include "core/boxes.hpp"

#include <algorithm>

#include "core/array_access.hpp"
#include "core/digest.hpp"
#include "core/fail.hpp"

namespace repliq {

std::string to_string(const Box& box) {
  std::string text = "[";
  for (std::size_t dim = 0; dim < std::min(box.start.size(), box.shape.size()); ++dim) {
    const auto end = static_cast<std::uint64_t>(box.start[dim]) + box.shape[dim];
    text +=
        fmt::format("{}{}:{}", dim > 0 ? ", " : "", box.start[dim], static_cast<std::int64_t>(end));
  }
  return text + "]";
}

}  // namespace repliq

namespace repliq::detail {
namespace {

std::int64_t end_of(const Box& box, std::size_t dim) { return box.start[dim] + box.shape[dim]; }

template <class Value>
Dims for_each_dimension(const Box& box, Value value_at) {
  std::vector<std::int64_t> values(box.shape.size());
  for (std::size_t dim = 0; dim < values.size(); ++dim) values[dim] = value_at(dim);
  return values;
}

Box with_range(const Box& box, std::size_t along, std::int64_t begin, std::int64_t end) {
  return {for_each_dimension(box, [&](auto dim) { return dim == along ? begin : box.start[dim]; }),
          for_each_dimension(
              box, [&](auto dim) { return dim == along ? end - begin : box.shape[dim]; })};
}

}  // namespace

Box whole_box(const Shape& shape) { return {std::vector<std::int64_t>(shape.size()), shape}; }

bool is_empty(const Box& box) { return std::ranges::count(box.shape, 0) > 0; }

bool fits_in(const Box& box, const Shape& whole) {
  if (box.start.size() != whole.size() || box.shape.size() != whole.size()) return false;
  const bool has_elements = !is_empty(box);
  for (std::size_t dim = 0; dim < whole.size(); ++dim) {
    if (box.start[dim] < 0 || box.shape[dim] < 0 || whole[dim] < 0) return false;
    if (has_elements && box.shape[dim] > whole[dim] - box.start[dim]) return false;
  }
  return true;
}

void require_fit(std::string_view name, const Box& box, const Shape& whole) {
  if (fits_in(box, whole)) return;
  reject("a box of shape {} that starts at {} does not fit in array {}, whose shape is {}",
         to_string(box.shape), to_string(box.start), quote(name), to_string(whole));
}

bool contains(const Box& outer, const Box& inner) {
  for (std::size_t dim = 0; dim < outer.shape.size(); ++dim) {
    if (inner.start[dim] < outer.start[dim] || end_of(inner, dim) > end_of(outer, dim))
      return false;
  }
  return true;
}

bool intersect(const Box& a, const Box& b) {
  for (std::size_t dim = 0; dim < a.shape.size(); ++dim) {
    if (std::max(a.start[dim], b.start[dim]) >= std::min(end_of(a, dim), end_of(b, dim)))
      return false;
  }
  return true;
}

Box intersection(const Box& a, const Box& b) {
  const Dims start =
      for_each_dimension(a, [&](auto dim) { return std::max(a.start[dim], b.start[dim]); });
  return {start, for_each_dimension(a, [&](auto dim) {
            return std::min(end_of(a, dim), end_of(b, dim)) - start[dim];
          })};
}

std::vector<Box> subtract(const std::vector<Box>& boxes, const Box& hole) {
  std::vector<Box> left;
  for (Box rest : boxes) {
    if (!intersect(rest, hole)) {
      left.push_back(rest);
      continue;
    }
    const Box inner = intersection(rest, hole);
    for (std::size_t dim = 0; dim < inner.shape.size(); ++dim) {
      if (rest.start[dim] < inner.start[dim])
        left.push_back(with_range(rest, dim, rest.start[dim], inner.start[dim]));
      if (end_of(inner, dim) < end_of(rest, dim))
        left.push_back(with_range(rest, dim, end_of(inner, dim), end_of(rest, dim)));
      rest = with_range(rest, dim, inner.start[dim], end_of(inner, dim));
    }
  }
  return left;
}

Box relative_to(const Box& box, const Dims& origin) {
  return {for_each_dimension(box, [&](auto dim) { return box.start[dim] - origin[dim]; }),
          box.shape};
}

Array view_of(const Array& array, const Box& box) {
  Array view = array;
  for (std::size_t dim = 0; dim < box.shape.size(); ++dim) {
    if (box.shape[dim] != array.shape()[dim])
      view = view.slice(static_cast<int>(dim), box.start[dim], end_of(box, dim));
  }
  return view;
}

Cut Cut::of(DType dtype, const Shape& whole, const Box& box) {
  std::vector<std::int64_t> strides(whole.size(), 1);
  std::size_t first_bit = 0;
  for (std::size_t dim = whole.size(); dim-- > 0;) {
    if (dim > 0) strides[dim - 1] = strides[dim] * whole[dim];
    first_bit += box.start[dim] * strides[dim] * bits(dtype);
  }
  if (first_bit % 8 != 0)
    reject("box {} of {} splits a byte", to_string(box), describe(dtype, whole));
  return {first_bit / 8, byte_layout(dtype, box.shape, strides)};
}

bool Cut::is_sound(std::size_t bytes) const {
  if (offset >= bytes || layout.run_bytes == 0 || layout.run_bytes > bytes - offset) return false;
  std::size_t span = layout.run_bytes;
  for (const auto [count, stride] : layout.axes) {
    if (count < 2 || std::cmp_less(stride, span) ||
        std::cmp_greater(count - 1, (bytes - offset - span) / stride))
      return false;
    span += (count - 1) * stride;
  }
  return true;
}

std::size_t Cut::bytes() const {
  std::size_t bytes = layout.run_bytes;
  for (const ByteAxis& axis : layout.axes) bytes *= axis.count;
  return bytes;
}

std::uint64_t Cut::key() const {
  std::uint64_t key = 0;
  const auto add = [&](std::uint64_t word) { key = digest_term(digest_term(key, 0) ^ word, 1); };
  add(offset);
  add(layout.run_bytes);
  for (const auto [count, stride] : layout.axes) {
    add(count);
    add(stride);
  }
  return key;
}

}  // namespace repliq::detail
