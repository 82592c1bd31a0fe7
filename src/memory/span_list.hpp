#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

#include "device/upstream.hpp"

namespace repliq::detail {

class FreeIndex;
struct StreamCache;

/// A stretch of an allocator's addresses. It is kept apart from them, as the host cannot touch a
/// GPU's memory.
struct Span {
  std::byte* start = nullptr;
  std::size_t bytes = 0;
  /// Its neighbours in the same segment.
  Span* below = nullptr;
  Span* above = nullptr;
  /// Its place in a FreeIndex, in an AddressTable, or among the spare records.
  Span* next = nullptr;
  /// In a FreeIndex, the pointer to it.
  Span** link = nullptr;
  std::byte* segment = nullptr;
  /// Null while it is live.
  FreeIndex* listed_in = nullptr;
  /// While it is live: where it goes when freed, if it was allocated for a stream.
  StreamCache* home = nullptr;
  /// While it is live: whether it goes back to the pages that small lasting blocks share.
  bool among_small = false;

  std::byte* end() const noexcept { return start + bytes; }
};

/// Cuts and joins spans, and recycles their records so that a warm allocator never calls malloc.
class SpanList {
 public:
  /// A span with no neighbours.
  Span* add_segment(std::byte* start, std::size_t bytes) {
    Span* span = new_record();
    *span = {.start = start, .bytes = bytes, .segment = start};
    return span;
  }
  void remove_segment(Span* span) noexcept { recycle(span); }

  /// Leaves `span` its first `bytes`, and returns the rest.
  Span* split(Span* span, std::size_t bytes) {
    Span* rest = new_record();
    *rest = {.start = span->start + bytes,
             .bytes = span->bytes - bytes,
             .below = span,
             .above = span->above,
             .segment = span->segment,
             .among_small = span->among_small};
    if (span->above != nullptr) span->above->below = rest;
    span->above = rest;
    span->bytes = bytes;
    return rest;
  }

  /// Grows `span` over its upper neighbour.
  void absorb_above(Span* span) noexcept {
    Span* gone = span->above;
    span->bytes += gone->bytes;
    span->above = gone->above;
    if (span->above != nullptr) span->above->below = span;
    recycle(gone);
  }

  /// Makes sure that the next `count` records can be had without throwing.
  void prepare(std::size_t count) {
    while (spare_count_ < count) recycle(&records_.emplace_back());
  }

 private:
  Span* new_record() {
    prepare(1);
    Span* record = spare_;
    spare_ = record->next;
    --spare_count_;
    return record;
  }
  void recycle(Span* record) noexcept {
    record->next = spare_;
    spare_ = record;
    ++spare_count_;
  }

  std::deque<Span> records_;
  Span* spare_ = nullptr;
  std::size_t spare_count_ = 0;
};

}  // namespace repliq::detail
