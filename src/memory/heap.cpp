#include "memory/heap.hpp"

#include <algorithm>
#include <utility>

#include "core/units.hpp"

namespace repliq::detail {
namespace {

/// A segment that cannot grow goes back whole or not at all, so one small tenant would pin it.
/// Those above this size have one tenant, which nearly fills them.
constexpr std::size_t largest_shared_segment = 32 * mib;

}  // namespace

Heap::~Heap() {
  try {
    trim();
  } catch (const std::bad_alloc&) {
    // The rest goes with the process.
  }
}

Span* Heap::take(FreeIndex& index, std::size_t bytes) {
  Span* span = index.best_fit(bytes);
  if (span == nullptr || (bytes = share_of(span, bytes)) == 0) return nullptr;
  cut(span, bytes);
  return span;
}

std::size_t Heap::share_of(const Span* span, std::size_t bytes) const noexcept {
  if (growable_ || span->bytes <= largest_shared_segment || span->below != nullptr ||
      span->above != nullptr || span->segment == open_segment_) {
    return bytes;
  }
  return span->bytes <= bytes + bytes / 8 ? span->bytes : 0;
}

void Heap::cut(Span* span, std::size_t bytes) {
  spans_.prepare(1);
  FreeIndex& index = *span->listed_in;
  index.remove(span);
  if (span->bytes > bytes) index.insert(spans_.split(span, bytes));
}

Span* Heap::give_back(Span* span, FreeIndex& index) noexcept {
  if (span->above != nullptr && span->above->listed_in == &index) {
    index.remove(span->above);
    spans_.absorb_above(span);
  }
  if (span->below != nullptr && span->below->listed_in == &index) {
    span = span->below;
    index.remove(span);
    spans_.absorb_above(span);
  }
  index.insert(span);
  return span;
}

Span* Heap::grow(FreeIndex& index, std::size_t bytes, std::size_t allowance) {
  spans_.prepare(2);
  if (!asked_to_reserve_) {
    const std::span<std::byte> range = upstream_->reserve();
    asked_to_reserve_ = true;
    growable_ = !range.empty();
    if (growable_) holes_.insert(spans_.add_segment(range.data(), range.size()));
  }
  allowance = std::min(allowance, upstream_->available());
  if (!growable_) return add_segment(index, bytes, allowance);
  bytes = round_up(bytes, block_alignment);
  return grow_in_place(index, bytes, allowance) ? take(index, bytes) : nullptr;
}

Span* Heap::add_segment(FreeIndex& index, std::size_t bytes, std::size_t allowance) {
  const std::size_t asked = round_up(bytes, upstream_->granularity());
  const std::size_t counted = round_up(asked, block_alignment);
  std::byte* start = counted <= allowance ? upstream_->map(nullptr, asked) : nullptr;
  if (start == nullptr) return nullptr;
  pieces_.emplace(start, counted);
  mapped_bytes_ += counted;
  Span* span = give_back(spans_.add_segment(start, counted), index);
  cut(span, counted > largest_shared_segment ? counted : round_up(bytes, block_alignment));
  return span;
}

bool Heap::grow_in_place(FreeIndex& index, std::size_t bytes, std::size_t allowance) {
  const auto usable = [&](const Span* span) {
    return span != nullptr && (span->listed_in == &index || span->listed_in == &idle_) ? span->bytes
                                                                                       : 0;
  };
  // A hole's free neighbours count towards the request. Of the holes that need the least new
  // memory, the lowest keeps the heap compact.
  Span* chosen = nullptr;
  std::size_t needed = 0;
  for (Span* hole : holes_.spans()) {
    const std::size_t below = usable(hole->below);
    if (below + hole->bytes + usable(hole->above) < bytes) continue;
    const std::size_t here =
        std::min(hole->bytes, round_up(bytes - std::min(below, bytes), upstream_->granularity()));
    if (chosen == nullptr || std::pair(here, hole->start) < std::pair(needed, chosen->start)) {
      chosen = hole;
      needed = here;
    }
  }
  if (chosen == nullptr || needed > allowance) return false;
  for (Span* neighbour : {chosen->below, needed == chosen->bytes ? chosen->above : nullptr}) {
    if (usable(neighbour) == 0) continue;
    neighbour->listed_in->remove(neighbour);
    give_back(neighbour, index);
  }

  upstream_->anticipate(chosen->start, needed);
  while (needed > 0) {
    const std::size_t piece = std::min(needed, upstream_->largest_piece());
    spans_.prepare(1);
    if (upstream_->map(chosen->start, piece) == nullptr) return false;
    pieces_.emplace(chosen->start, piece);
    mapped_bytes_ += piece;
    needed -= piece;
    cut(chosen, piece);
    give_back(std::exchange(chosen, chosen->above), index);
  }
  return true;
}

void Heap::trim(Remainder remainder) {
  for (Span* span : idle_.spans(upstream_->granularity())) {
    if (mapped_bytes_ > remainder.at_most) unmap_within(span, remainder);
  }
}

void Heap::unmap_within(Span* span, Remainder remainder) {
  spans_.prepare(2);
  // From the top down, so that what is kept lies next to what is in use.
  std::byte* start = nullptr;
  std::byte* end = nullptr;
  for (auto above = pieces_.lower_bound(span->end());
       above != pieces_.begin() && mapped_bytes_ > remainder.at_most;) {
    const auto [address, bytes] = *--above;
    if (address < span->start) break;
    if (address + bytes > span->end()) continue;
    if (mapped_bytes_ - bytes < remainder.at_least) break;
    upstream_->unmap(address, bytes);
    mapped_bytes_ -= bytes;
    if (end == nullptr) end = address + bytes;
    start = address;
    above = pieces_.erase(above);
  }
  if (start == nullptr) return;

  idle_.remove(span);
  if (!growable_) {
    if (span->segment == open_segment_) open_segment_ = nullptr;
    return spans_.remove_segment(span);
  }
  if (start > span->start) {
    Span* upper = spans_.split(span, static_cast<std::size_t>(start - span->start));
    idle_.insert(std::exchange(span, upper));
  }
  if (end < span->end()) idle_.insert(spans_.split(span, static_cast<std::size_t>(end - start)));
  give_back(span, holes_);
}

bool Heap::contains(const void* address) const {
  auto piece = pieces_.upper_bound(address);
  if (piece == pieces_.begin()) return false;
  --piece;
  return std::less<>()(address, piece->first + piece->second);
}

}  // namespace repliq::detail
