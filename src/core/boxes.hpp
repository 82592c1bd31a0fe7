#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/box.hpp>

#include "core/byte_layout.hpp"

// The geometry of boxes. Two that are used together have as many dimensions.
namespace repliq::detail {

Box whole_box(const Shape& shape);
bool is_empty(const Box& box);
/// Whether it has the dimensions of `whole`, and unless it is empty, lies inside.
bool fits_in(const Box& box, const Shape& whole);
/// Throws unless it does, naming the array.
void require_fit(std::string_view name, const Box& box, const Shape& whole);

bool contains(const Box& outer, const Box& inner);
bool intersect(const Box& a, const Box& b);
Box intersection(const Box& a, const Box& b);
/// What `boxes` have outside `hole`, as boxes that do not overlap if those did not.
std::vector<Box> subtract(const std::vector<Box>& boxes, const Box& hole);
/// The same elements, counted from `origin`.
Box relative_to(const Box& box, const Dims& origin);

/// Throws if that would split a byte.
Array view_of(const Array& array, const Box& box);

/// Where the bytes of a box lie in a contiguous array.
struct Cut {
  std::size_t offset = 0;
  ByteLayout layout{};

  /// Throws if the box splits a byte.
  static Cut of(DType dtype, const Shape& whole, const Box& box);

  /// Whether it lies in the first `bytes`, and has none of them twice.
  bool is_sound(std::size_t bytes) const;
  std::size_t bytes() const;
  /// A hash, which is the same in every process.
  std::uint64_t key() const;
};

}  // namespace repliq::detail
