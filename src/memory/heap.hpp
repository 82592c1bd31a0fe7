#pragma once

#include <cstddef>
#include <map>
#include <memory>

#include "device/upstream.hpp"
#include "memory/free_index.hpp"
#include "memory/span_list.hpp"

namespace repliq::detail {

/// Best fit with splitting and merging over an upstream's memory. It knows nothing of threads or
/// streams: what it is given back must be idle. Sizes are multiples of block_alignment.
class Heap {
 public:
  explicit Heap(std::unique_ptr<Upstream> upstream) : upstream_(std::move(upstream)) {}
  /// Spans still in use stay mapped, since something may yet write to them.
  ~Heap();
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  /// A span from memory that is already mapped, or null.
  Span* take(std::size_t bytes);
  /// Maps the least memory that makes take(bytes) succeed, unless that is more than `allowance`.
  bool grow(std::size_t bytes, std::size_t allowance);
  void give_back(Span* span) noexcept;
  /// Cuts a span in use in two, and returns the upper part.
  Span* split(Span* span, std::size_t bytes) { return spans_.split(span, bytes); }

  /// Unmaps every piece that is wholly free.
  void trim();

  std::size_t mapped_bytes() const noexcept { return mapped_bytes_; }
  std::size_t largest_free_bytes() const;

 private:
  bool grow_in_place(std::size_t bytes, std::size_t allowance);
  void unmap_within(Span* span);
  void list(Span* span) noexcept;

  std::unique_ptr<Upstream> upstream_;
  bool asked_to_reserve_ = false;
  bool growable_ = false;
  SpanList spans_;
  FreeIndex free_;
  FreeIndex holes_;
  /// What the upstream has mapped: start and size.
  std::map<std::byte*, std::size_t> pieces_;
  std::size_t mapped_bytes_ = 0;
};

}  // namespace repliq::detail
