#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <repliq/array.hpp>

#include "device/backend.hpp"

namespace repliq::detail {

/// Lent arrays of which each shares elements with another, as views of one tensor may.
struct Overlap {
  /// Positions in the list that was searched, by address, and the larger first.
  std::vector<std::size_t> members;
  /// From the lowest byte of any to the highest.
  Bytes extent;
};

/// Arrays that only interleave, as the columns of one matrix do, make no overlap.
std::vector<Overlap> find_overlaps(std::span<const Array> arrays);

/// Whether it has every byte between its bounds, in whatever order.
bool is_dense(const Array& array);

}  // namespace repliq::detail
