#include "memory/heap.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/units.hpp"

namespace repliq::detail {
namespace {

using State = Span::State;

std::size_t bytes_if_free(const Span* span) {
  return span != nullptr && span->state == State::free ? span->bytes : 0;
}

}  // namespace

Heap::~Heap() {
  try {
    trim();
  } catch (const std::bad_alloc&) {
    // The rest goes with the process.
  }
}

Span* Heap::take(std::size_t bytes) {
  Span* span = free_.best_fit(bytes, 4);
  if (span == nullptr) span = free_.best_fit(bytes, std::numeric_limits<std::size_t>::max());
  if (span == nullptr) return nullptr;
  spans_.prepare(1);
  free_.remove(span);
  if (span->bytes > bytes) free_.insert(spans_.split(span, bytes));
  span->state = State::used;
  return span;
}

void Heap::give_back(Span* span) noexcept {
  span->state = State::free;
  list(span);
}

bool Heap::grow(std::size_t bytes, std::size_t allowance) {
  spans_.prepare(1);
  if (!asked_to_reserve_) {
    const std::span<std::byte> range = upstream_->reserve();
    asked_to_reserve_ = true;
    growable_ = !range.empty();
    if (growable_) list(spans_.add_segment(range.data(), range.size(), State::unmapped));
  }
  allowance = std::min(allowance, upstream_->available());
  if (growable_) return grow_in_place(bytes, allowance);

  bytes = round_up(bytes, upstream_->granularity());
  std::byte* start = bytes <= allowance ? upstream_->map(nullptr, bytes) : nullptr;
  if (start == nullptr) return false;
  pieces_.emplace(start, bytes);
  mapped_bytes_ += bytes;
  list(spans_.add_segment(start, bytes, State::free));
  return true;
}

bool Heap::grow_in_place(std::size_t bytes, std::size_t allowance) {
  // A hole's free neighbours count towards the request. Of the holes that need the least new
  // memory, the lowest keeps the heap compact.
  Span* chosen = nullptr;
  std::size_t needed = 0;
  for (Span* hole : holes_.spans()) {
    const std::size_t below = bytes_if_free(hole->below);
    if (below + hole->bytes + bytes_if_free(hole->above) < bytes) continue;
    const std::size_t here =
        std::min(hole->bytes, round_up(bytes - std::min(below, bytes), upstream_->granularity()));
    if (chosen == nullptr || std::pair(here, hole->start) < std::pair(needed, chosen->start)) {
      chosen = hole;
      needed = here;
    }
  }
  if (chosen == nullptr || needed > allowance) return false;

  while (needed > 0) {
    const std::size_t piece = std::min(needed, upstream_->largest_piece());
    spans_.prepare(1);
    if (upstream_->map(chosen->start, piece) == nullptr) return false;
    pieces_.emplace(chosen->start, piece);
    mapped_bytes_ += piece;
    needed -= piece;

    holes_.remove(chosen);
    Span* rest = chosen->bytes > piece ? spans_.split(chosen, piece) : nullptr;
    if (rest != nullptr) holes_.insert(rest);
    give_back(std::exchange(chosen, rest));
  }
  return true;
}

void Heap::trim() {
  for (Span* span : free_.spans()) unmap_within(span);
}

void Heap::unmap_within(Span* span) {
  spans_.prepare(2);
  auto piece = pieces_.lower_bound(span->start);
  if (piece == pieces_.end()) return;
  std::byte* const start = piece->first;
  std::byte* end = start;
  while (piece != pieces_.end() && piece->first + piece->second <= span->end()) {
    upstream_->unmap(piece->first, piece->second);
    mapped_bytes_ -= piece->second;
    end = piece->first + piece->second;
    piece = pieces_.erase(piece);
  }
  if (end == start) return;

  free_.remove(span);
  if (!growable_) return spans_.remove_segment(span);
  if (start > span->start) {
    Span* upper = spans_.split(span, static_cast<std::size_t>(start - span->start));
    free_.insert(std::exchange(span, upper));
  }
  if (end < span->end()) free_.insert(spans_.split(span, static_cast<std::size_t>(end - start)));
  span->state = State::unmapped;
  list(span);
}

std::size_t Heap::largest_free_bytes() const {
  std::size_t largest = 0;
  for (const Span* span : free_.spans()) largest = std::max(largest, span->bytes);
  return largest;
}

/// Indexes a free or unmapped span, merged with its neighbours of the same state.
void Heap::list(Span* span) noexcept {
  FreeIndex& index = span->state == State::free ? free_ : holes_;
  if (span->above != nullptr && span->above->state == span->state) {
    index.remove(span->above);
    spans_.absorb_above(span);
  }
  if (span->below != nullptr && span->below->state == span->state) {
    span = span->below;
    index.remove(span);
    spans_.absorb_above(span);
  }
  index.insert(span);
}

}  // namespace repliq::detail
