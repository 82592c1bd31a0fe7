#pragma once

#include <algorithm>
#include <cstddef>
#include <unordered_set>
#include <vector>

#include "model/version.hpp"

namespace repliq::detail {

/// Adds up the memory that only old versions hold, beside the `newest`.
class PinnedBytes {
 public:
  explicit PinnedBytes(const Version& newest) : newest_(newest) {}

  std::size_t total() const noexcept { return total_; }
  void add(const Version& pinned) {
    const std::vector<const Revision*> dropped =
        stored_values(newest_.arrays.dropped_from(pinned.arrays));
    // A pack lives on under a new name, and one of small arrays with any of them.
    const bool any_small = std::ranges::any_of(
        dropped, [](const Revision* array) { return array->bytes < array->pack->bytes; });
    for (const Revision* kept :
         stored_values(newest_.arrays.set_after(any_small ? 0 : pinned.number())))
      counted_.insert(kept->pack);
    for (const Revision* array : dropped) {
      if (counted_.insert(array->pack).second) total_ += array->pack->bytes;
    }
  }

 private:
  const Version& newest_;
  std::unordered_set<const Pack*> counted_;
  std::size_t total_ = 0;
};

}  // namespace repliq::detail
