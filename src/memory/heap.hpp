#pragma once

#include <cstddef>
#include <map>
#include <memory>

#include "device/upstream.hpp"
#include "memory/free_index.hpp"
#include "memory/span_list.hpp"

namespace repliq::detail {

/// How many mapped bytes a trim should leave. It stops under the first, and never passes the
/// second.
struct Remainder {
  std::size_t at_most = 0;
  std::size_t at_least = 0;
};

/// Best fit with splitting and merging over an upstream's memory. It knows nothing of threads or
/// streams. A free span lies in idle(), which anyone may use, or in an index of the caller's, and
/// merges only with neighbours in the same one. Sizes are multiples of block_alignment, but grow
/// takes any, so that an upstream can see the exact request.
class Heap {
 public:
  explicit Heap(std::unique_ptr<Upstream> upstream) : upstream_(std::move(upstream)) {}
  /// Spans that are not idle stay mapped, since something may yet write to them.
  ~Heap();
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  FreeIndex& idle() noexcept { return idle_; }
  const FreeIndex& idle() const noexcept { return idle_; }

  /// The best fit in `index`, or null.
  Span* take(FreeIndex& index, std::size_t bytes);
  /// How much of a span, free or not, a request would get: `bytes`, all of it, or none.
  std::size_t share_of(const Span* span, std::size_t bytes) const noexcept;
  /// Takes the first `bytes` of a free span.
  void cut(Span* span, std::size_t bytes);
  /// Cuts a span that is in no index in two, and returns the upper part.
  Span* split(Span* span, std::size_t bytes) { return spans_.split(span, bytes); }
  /// Returns the span that it has merged into.
  Span* give_back(Span* span, FreeIndex& index) noexcept;

  /// Maps the least memory that lets `index` serve `bytes`, and takes them. Null if that is more
  /// than `allowance`, or the upstream has none.
  Span* grow(FreeIndex& index, std::size_t bytes, std::size_t allowance);
  /// Lets requests of any size share the segment of `span`.
  void open_to_all(const Span* span) noexcept { open_segment_ = span->segment; }
  /// Unmaps pieces that are wholly idle.
  void trim(Remainder remainder = {});
  /// The same, within one idle span.
  void unmap_within(Span* span, Remainder remainder = {});

  std::size_t mapped_bytes() const noexcept { return mapped_bytes_; }
  bool contains(const void* address) const;

 private:
  Span* add_segment(FreeIndex& index, std::size_t bytes, std::size_t allowance);
  bool grow_in_place(FreeIndex& index, std::size_t bytes, std::size_t allowance);

  std::unique_ptr<Upstream> upstream_;
  bool asked_to_reserve_ = false;
  bool growable_ = false;
  const std::byte* open_segment_ = nullptr;
  SpanList spans_;
  FreeIndex idle_;
  FreeIndex holes_;
  /// What the upstream has mapped: start and size.
  std::map<std::byte*, std::size_t, std::less<>> pieces_;
  std::size_t mapped_bytes_ = 0;
};

}  // namespace repliq::detail
