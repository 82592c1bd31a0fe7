#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "memory/span_list.hpp"

namespace repliq::detail {

/// Live spans by their address: a hash table that chains through the spans themselves, so that
/// adding one allocates nothing.
class AddressTable {
 public:
  /// Makes sure that the next insert has room.
  void prepare() {
    if (2 * size_ < buckets_.size()) return;
    const std::vector<Span*> old = std::exchange(buckets_, std::vector<Span*>(2 * buckets_.size()));
    --shift_;
    size_ = 0;
    for (Span* span : old) {
      while (span != nullptr) insert(std::exchange(span, span->next));
    }
  }

  void insert(Span* span) noexcept {
    span->next = std::exchange(bucket(span->start), span);
    ++size_;
  }

  /// Removes and returns the span that starts at `address`, or null.
  Span* extract(const void* address) noexcept {
    Span** link = &bucket(address);
    while (*link != nullptr && (*link)->start != address) link = &(*link)->next;
    if (*link == nullptr) return nullptr;
    --size_;
    return std::exchange(*link, (*link)->next);
  }

 private:
  Span*& bucket(const void* address) noexcept {
    const std::uint64_t block = reinterpret_cast<std::uintptr_t>(address) / block_alignment;
    return buckets_[(block * 0x9e3779b97f4a7c15) >> shift_];
  }

  unsigned shift_ = 64 - 10;
  std::vector<Span*> buckets_ = std::vector<Span*>(std::size_t{1} << 10);
  std::size_t size_ = 0;
};

}  // namespace repliq::detail
