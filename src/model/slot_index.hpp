#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

namespace repliq::detail {

/// A hash table from a name to the slots that it may be in. It holds no names and only ever gains
/// entries, so all versions of a store can share it. One thread adds while any others search.
class SlotIndex {
 public:
  using Slot = std::uint32_t;

  explicit SlotIndex(std::size_t least_slots) : buckets_(2 * std::bit_ceil(least_slots)) {}

  std::size_t capacity() const noexcept { return buckets_.size() / 2; }
  bool full() const noexcept { return used_ == capacity(); }

  /// The first slot that was added for `name`, or for one with a like hash, and passes `test`.
  template <class Test>
  std::optional<Slot> find(std::string_view name, Test test) const {
    const std::uint64_t hash = std::hash<std::string_view>()(name);
    for (std::uint64_t at = hash;; ++at) {
      const std::uint64_t entry = buckets_[wrap(at)].load(std::memory_order_relaxed);
      if (entry == 0) return std::nullopt;
      const Slot slot = static_cast<Slot>(entry) - 1;
      if ((entry & tag_mask) == (hash & tag_mask) && test(slot)) return slot;
    }
  }

  /// Slots are handed out in rising order. The index must not be full.
  Slot add(std::string_view name) noexcept {
    const std::uint64_t hash = std::hash<std::string_view>()(name);
    std::uint64_t at = hash;
    while (buckets_[wrap(at)].load(std::memory_order_relaxed) != 0) ++at;
    buckets_[wrap(at)].store((hash & tag_mask) | (used_ + 1), std::memory_order_relaxed);
    return used_++;
  }

 private:
  static constexpr std::uint64_t tag_mask = ~std::uint64_t{0} << 32;

  std::size_t wrap(std::uint64_t position) const noexcept {
    return position & (buckets_.size() - 1);
  }

  /// The upper half of a hash, and a slot counted from 1.
  std::vector<std::atomic<std::uint64_t>> buckets_;
  Slot used_ = 0;
};

}  // namespace repliq::detail
