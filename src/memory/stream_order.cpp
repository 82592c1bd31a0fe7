#include "memory/stream_order.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace repliq::detail {

StreamOrder::StreamOrder(Heap& heap, std::shared_ptr<Backend> backend, Device device)
    : heap_(heap), backend_(std::move(backend)), device_(device) {}

StreamCache& StreamOrder::find_or_add(Stream stream, std::uint64_t thread) {
  for (const auto& cache : caches_) {
    if (cache->stream == stream && cache->thread == thread) return *cache;
  }
  // Threads come and go, and so would their caches.
  for (std::size_t i = caches_.size(); thread != 0 && i-- > 0;) {
    if (caches_[i]->thread != 0 && caches_[i]->live_blocks == 0) retire(*caches_[i]);
  }
  if (!spare_) spare_ = std::make_unique<StreamCache>();
  StreamCache& cache = *caches_.emplace_back(std::move(spare_));
  cache.stream = stream;
  cache.thread = thread;
  return cache;
}

Event StreamOrder::fence(const StreamCache& cache) const noexcept {
  return record_or_never(*backend_, queue_of(cache));
}

void StreamOrder::make_pending(StreamCache& cache) noexcept {
  if (cache.spans.bytes() == 0) return;
  const Event drained = fence(cache);
  while (Span* span = cache.spans.best_fit(block_alignment)) {
    cache.spans.remove(span);
    add_pending(span, {}, drained);
  }
}

void StreamOrder::retire(StreamCache& cache) noexcept {
  make_pending(cache);
  const auto place = std::find_if(caches_.begin(), caches_.end(),
                                  [&](const auto& known) { return known.get() == &cache; });
  spare_ = std::move(*place);
  caches_.erase(place);
  recent_ = nullptr;
}

void StreamOrder::add_pending(Span* span, std::vector<Event> holds, Event one_more) noexcept {
  pending_bytes_ += span->bytes;
  try {
    if (one_more) holds.push_back(std::move(one_more));
    const bool awaitable = std::ranges::none_of(holds, is_open_ended);
    pending_.emplace(span, std::move(holds));
    if (awaitable) awaitable_.insert(span);
  } catch (const std::bad_alloc&) {
    // It stays pending for good.
  }
}

std::vector<Event> StreamOrder::remove_pending(Span* span) noexcept {
  if (span->listed_in != nullptr) awaitable_.remove(span);
  pending_bytes_ -= span->bytes;
  return std::move(pending_.extract(span).mapped());
}

std::vector<Event> StreamOrder::pending_events() const {
  std::vector<Event> events;
  for (const auto& [span, holds] : pending_)
    events.insert(events.end(), holds.begin(), holds.end());
  return events;
}

std::vector<Span*> StreamOrder::take_finished() {
  // Asking may throw, so it comes before anything changes hands.
  std::vector<Span*> finished;
  for (auto& [span, holds] : pending_) {
    while (!holds.empty() && done(holds.back())) holds.pop_back();
    if (holds.empty()) finished.push_back(span);
  }
  for (Span* span : finished) remove_pending(span);
  return finished;
}

bool StreamOrder::empty_idle_streams() {
  bool any = false;
  for (const auto& cache : caches_) {
    if (cache->spans.bytes() == 0 || !backend_->idle(queue_of(*cache))) continue;
    while (Span* span = cache->spans.best_fit(block_alignment)) {
      cache->spans.remove(span);
      heap_.give_back(span, heap_.idle());
    }
    any = true;
  }
  return any;
}

void StreamOrder::fence_all() noexcept {
  for (const auto& cache : caches_) {
    if (cache->spans.bytes() > 0 && !backend_->capturing(queue_of(*cache))) make_pending(*cache);
  }
}

void StreamOrder::forget_user_streams() noexcept {
  for (const auto& cache : caches_) {
    if (is_built_in(cache->stream)) continue;
    while (Span* span = cache->spans.best_fit(block_alignment)) cache->spans.remove(span);
  }
}

/// Those that a stream can take from. No event can be recorded on a stream in a graph capture.
std::vector<const FreeIndex*> StreamOrder::open_indexes() const {
  std::vector<const FreeIndex*> indexes{&heap_.idle(), &awaitable_};
  for (const auto& cache : caches_) {
    if (cache->spans.bytes() > 0 && !backend_->capturing(queue_of(*cache))) {
      indexes.push_back(&cache->spans);
    }
  }
  return indexes;
}

/// The first span of the shortest run that is long enough.
Span* StreamOrder::find_run(std::size_t bytes) const {
  const std::vector<const FreeIndex*> indexes = open_indexes();
  const auto available = [&](const Span* span) {
    return span != nullptr && std::ranges::count(indexes, span->listed_in) > 0;
  };

  Span* best = nullptr;
  std::size_t best_bytes = std::numeric_limits<std::size_t>::max();
  const auto consider = [&](Span* first) {
    if (available(first->below) || heap_.share_of(first, bytes) == 0) return;
    std::size_t run = 0;
    for (Span* span = first; available(span); span = span->above) run += span->bytes;
    if (run < bytes || run >= best_bytes) return;
    best = first;
    best_bytes = run;
  };
  for (const FreeIndex* index : indexes) std::ranges::for_each(index->spans(), consider);
  return best;
}

Span* StreamOrder::take_over_one(StreamCache& cache, std::size_t bytes) {
  Span* best = nullptr;
  for (const FreeIndex* index : open_indexes()) {
    Span* span = index == &cache.spans ? nullptr : index->best_fit(bytes);
    if (span == nullptr || heap_.share_of(span, bytes) == 0) continue;
    if (best == nullptr || span->bytes < best->bytes) best = span;
  }
  return best != nullptr ? take_over(cache, best, bytes) : nullptr;
}

Span* StreamOrder::take_over_run(StreamCache& cache, std::size_t bytes) {
  std::size_t elsewhere = heap_.idle().bytes() + pending_bytes_;
  for (const auto& other : caches_) elsewhere += other.get() == &cache ? 0 : other->spans.bytes();
  if (elsewhere == 0 || elsewhere + cache.spans.bytes() < bytes) return nullptr;
  Span* first = find_run(bytes);
  return first != nullptr ? take_over(cache, first, bytes) : nullptr;
}

Span* StreamOrder::take_over(StreamCache& cache, Span* first, std::size_t bytes) {
  Span* span = first;
  // Each span moves to the cache once the stream waits for it, so a failure loses nothing.
  const Queue queue{device_, cache.stream};
  bytes = heap_.share_of(span, bytes);
  const std::byte* const end = span->start + bytes;
  std::vector<const FreeIndex*> awaited{&heap_.idle(), &cache.spans};
  while (true) {
    const std::size_t wanted = std::min<std::size_t>(span->bytes, end - span->start);
    if (span->listed_in == &awaitable_) {
      for (const Event& hold : pending_.at(span)) backend_->order_after(queue, hold);
      std::vector<Event> holds = remove_pending(span);
      if (wanted < span->bytes) add_pending(heap_.split(span, wanted), std::move(holds));
    } else {
      for (const auto& other : caches_) {
        if (&other->spans != span->listed_in || std::ranges::count(awaited, span->listed_in) > 0) {
          continue;
        }
        backend_->order_after(queue, backend_->record(queue_of(*other)));
        awaited.push_back(span->listed_in);
      }
      heap_.cut(span, wanted);
    }
    span = heap_.give_back(span, cache.spans);
    if (span->end() >= end) break;
    span = span->above;
  }
  heap_.cut(span, bytes);
  return span;
}

std::size_t StreamOrder::largest_free_bytes() const {
  std::size_t largest = 0;
  const auto consider = [&](const FreeIndex& index) {
    for (const Span* span : index.spans()) largest = std::max(largest, span->bytes);
  };
  consider(heap_.idle());
  for (const auto& cache : caches_) consider(cache->spans);
  return largest;
}

}  // namespace repliq::detail
