#include "memory/caching_allocator.hpp"

#include <algorithm>
#include <utility>

#include <repliq/options.hpp>

#include "core/fail.hpp"
#include "core/units.hpp"

namespace repliq::detail {
namespace {

constexpr std::size_t small_page_bytes = 2 * small_block_bytes;

}  // namespace

CachingAllocator::CachingAllocator(AllocatorSetup setup)
    : name_(std::move(setup.name)),
      direct_(setup.direct),
      reclaimers_(std::move(setup.reclaimers)),
      backend_(std::move(setup.backend)),
      device_(setup.device),
      inheritable_(setup.inheritable),
      limits_(setup.limits),
      heap_(std::move(setup.upstream)),
      free_(heap_, backend_, device_) {}

CachingAllocator::~CachingAllocator() {
  try {
    Lock lock(mutex_);
    free_.forget_user_streams();
    wait_for_pending(lock);
  } catch (const std::exception&) {
    // The GPU has faulted, so its blocks stay mapped.
  }
}

Block CachingAllocator::allocate(std::size_t bytes) {
  if (bytes == 0) return {};
  Lock lock(mutex_);
  // The library uses all of such a block, so even direct mode must round it up.
  const bool round = direct_ && bytes < unlimited / 2;
  return to_block(acquire(lock, round ? round_up(bytes, block_alignment) : bytes, std::nullopt));
}

Block CachingAllocator::allocate_lasting(std::size_t bytes) {
  refuse_if_forked();
  Lock lock(mutex_);
  trim_if_shrunk();
  if (bytes > 0 && bytes <= small_block_bytes && !direct_) {
    if (Span* span =
            limits_cache() ? nullptr : take_among_small(round_up(bytes, block_alignment))) {
      hand_out(span, nullptr)->among_small = true;
      return to_block(span);
    }
  }
  lock.unlock();
  return allocate(bytes);
}

/// A cache that is many times what has been in use for a while is from a time that has passed. On a
/// GPU it is the application's cache too, whose rhythm a store's commits say nothing of.
void CachingAllocator::trim_if_shrunk() {
  constexpr int stretch = 32;
  lately_.least = std::min(lately_.least, in_use_bytes());
  lately_.most = std::max(lately_.most, in_use_bytes());
  if (on_gpu() || ++lately_.requests < stretch) return;
  collect_pending();
  const bool is_steady = lately_.most - lately_.least < heap_.mapped_bytes() / 64;
  if (is_steady && heap_.mapped_bytes() > 4 * lately_.most + 32 * mib) {
    peak_demand_ = lately_.most;
    heap_.trim({.at_most = 2 * lately_.most + 8 * mib, .at_least = preallocated_bytes_});
  }
  lately_ = {0, in_use_bytes(), in_use_bytes()};
}

Span* CachingAllocator::take_among_small(std::size_t bytes) {
  Span* span = heap_.take(among_small_, bytes);
  if (span == nullptr) {
    collect_pending();
    span = heap_.take(among_small_, bytes);
  }
  if (span != nullptr) {
    ++stats_.hits;
    return span;
  }
  Span* page = take_rest_of_small_page(bytes);
  if (page == nullptr) page = find_or_grow(small_page_bytes, nullptr);
  if (page == nullptr) return nullptr;
  heap_.give_back(page, among_small_);
  return heap_.take(among_small_, bytes);
}

/// A purge makes the free part of a page idle. Unless that is taken back, each purge costs a page.
Span* CachingAllocator::take_rest_of_small_page(std::size_t bytes) {
  const auto is_of_small_page = [&](const Span* span) {
    return span != nullptr &&
           (span->listed_in != nullptr ? span->listed_in == &among_small_ : span->among_small);
  };
  for (Span* span : heap_.idle().spans(bytes)) {
    if (span->bytes < bytes || span->bytes >= small_page_bytes) continue;
    if (!is_of_small_page(span->below) && !is_of_small_page(span->above)) continue;
    heap_.idle().remove(span);
    ++stats_.hits;
    return span;
  }
  return nullptr;
}

void CachingAllocator::free_small_pages() noexcept {
  while (Span* span = among_small_.best_fit(block_alignment)) {
    among_small_.remove(span);
    heap_.give_back(span, heap_.idle());
  }
}

bool CachingAllocator::is_fragmented_for(std::size_t bytes) {
  const Lock lock(mutex_);
  collect_pending();
  return heap_.idle().bytes() >= bytes && heap_.idle().best_fit(bytes) == nullptr;
}

void CachingAllocator::refuse_if_forked() const {
  if (inheritable_ || !home_.is_forked()) return;
  reject("cannot allocate on {} in a process that was forked from its context's", name_);
}

Block CachingAllocator::try_allocate(std::size_t bytes) {
  refuse_if_forked();
  const Lock lock(mutex_);
  Span* span = find_or_grow(round_up(bytes, block_alignment), nullptr);
  return span != nullptr ? to_block(hand_out(span, nullptr)) : Block();
}

Block CachingAllocator::allocate(std::size_t bytes, Stream stream) {
  if (bytes == 0) return {};
  Lock lock(mutex_);
  return to_block(acquire(lock, bytes, stream));
}

Block CachingAllocator::to_block(Span* span) {
  Block block;
  block.allocator_ = shared_from_this();
  block.span_ = span;
  return block;
}

void* CachingAllocator::allocate_raw(std::size_t bytes, Stream stream) {
  if (bytes == 0) return nullptr;
  Lock lock(mutex_);
  raw_blocks_.prepare();
  Span* span = acquire(lock, bytes, stream);
  raw_blocks_.insert(span);
  return span->start;
}

void* CachingAllocator::allocate_aligned(std::size_t bytes, std::size_t alignment) {
  if (alignment <= block_alignment) return allocate_raw(bytes, {});
  Lock lock(mutex_);
  raw_blocks_.prepare();
  Span* span = acquire(lock, std::min(bytes, unlimited - alignment) + alignment, std::nullopt);
  if (const std::size_t lead = -reinterpret_cast<std::uintptr_t>(span->start) % alignment) {
    release(std::exchange(span, heap_.split(span, lead)), {});
  }
  raw_blocks_.insert(span);
  return span->start;
}

void CachingAllocator::deallocate_raw(void* memory, Event hold) {
  if (memory == nullptr) return;
  std::vector<Event> holds;
  if (hold) holds.push_back(std::move(hold));
  const Lock lock(mutex_);
  if (Span* span = raw_blocks_.extract(memory)) return release(span, std::move(holds));
  if (heap_.contains(memory)) {
    reject("cannot free {} on {}: a double free, or not an address that allocate returned", memory,
           name_);
  }
  reject("cannot free {} on {}: a foreign pointer, or one whose memory has gone back to the system",
         memory, name_);
}

Span* CachingAllocator::acquire(Lock& lock, std::size_t bytes, std::optional<Stream> stream) {
  refuse_if_forked();
  if (bytes > std::min(limits_.memory_limit, unlimited / 2)) throw_out_of_memory(bytes);
  StreamCache* cache = stream && on_gpu() ? &free_.enter(*stream) : nullptr;
  Span* span = nullptr;
  try {
    const std::size_t rounded = round_up(bytes, block_alignment);
    // Looking at every pending block on every request would be quadratic. A stream's request looks
    // only to enforce a limit, as that takes CUDA calls.
    if (free_.pending_blocks() > 0 && (cache == nullptr || limits_cache()) &&
        ++requests_since_collection_ > free_.pending_blocks() / 8) {
      collect_pending();
    }
    if (!direct_) {
      if (cache != nullptr) span = heap_.take(cache->spans, rounded);
      if (span == nullptr) span = heap_.take(heap_.idle(), rounded);
    }
    if (span != nullptr) {
      ++stats_.hits;
    } else {
      span = acquire_slowly(lock, bytes, cache);
    }
  } catch (...) {
    if (cache != nullptr) free_.leave(*cache);
    throw;
  }
  return hand_out(span, cache);
}

Span* CachingAllocator::hand_out(Span* span, StreamCache* cache) noexcept {
  span->home = cache;
  span->among_small = false;
  stats_.live_bytes += span->bytes;
  stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes);
  return span;
}

Span* CachingAllocator::acquire_slowly(Lock& lock, std::size_t bytes, StreamCache* cache) {
  if (cache != nullptr) backend_->refuse_capture({device_, cache->stream});
  if (Span* span = find_or_grow(bytes, cache)) return span;
  wait_for_pending(lock);
  if (Span* span = find_or_grow(bytes, cache)) return span;
  heap_.trim();
  if (Span* span = find_or_grow(bytes, cache)) return span;

  if (reclaimers_) {
    lock.unlock();
    reclaimers_->purge(device_);
    lock.lock();
    wait_for_pending(lock);
    heap_.trim();
    if (Span* span = find_or_grow(bytes, cache)) return span;
  }
  settle();
  heap_.trim();  // A failed growth may have mapped a part.
  throw_out_of_memory(bytes);
}

Span* CachingAllocator::find_or_grow(std::size_t bytes, StreamCache* cache) {
  const std::size_t rounded = round_up(bytes, block_alignment);
  // Memory that needs no wait is better, but with many pending blocks it costs too much to find.
  const bool in_haste = cache != nullptr && !direct_ && free_.pending_blocks() > 32;
  Span* span = in_haste ? free_.take_over_one(*cache, rounded) : nullptr;
  if (span == nullptr) collect_pending();
  if (!direct_) {
    if (span == nullptr && cache != nullptr) span = heap_.take(cache->spans, rounded);
    if (span == nullptr) span = heap_.take(heap_.idle(), rounded);
    if (span == nullptr && cache != nullptr) span = free_.take_over_one(*cache, rounded);
    if (span == nullptr && cache != nullptr) span = free_.take_over_run(*cache, rounded);
    if (span == nullptr && cache == nullptr && free_.empty_idle_streams()) {
      span = heap_.take(heap_.idle(), rounded);
    }
    if (span != nullptr) {
      ++stats_.hits;
      return span;
    }
  }
  trim_before_growth(rounded);
  const std::size_t limit = limits_.memory_limit;
  // Another GPU's stream fails here, and not unnoticed when the block is freed.
  if (cache != nullptr) backend_->record({device_, cache->stream});
  span = heap_.grow(cache != nullptr ? cache->spans : heap_.idle(), bytes,
                    limit - std::min(limit, heap_.mapped_bytes()));
  if (span == nullptr) return nullptr;
  ++stats_.misses;
  peak_demand_ = std::max(peak_demand_, in_use_bytes());
  stats_.peak_reserved_bytes = std::max(stats_.peak_reserved_bytes, heap_.mapped_bytes());
  return span;
}

void CachingAllocator::release(Span* span, std::vector<Event>&& holds) noexcept {
  stats_.live_bytes -= span->bytes;
  StreamCache* cache = std::exchange(span->home, nullptr);
  if (cache == nullptr) {
    return holds.empty() ? make_idle(span) : free_.add_pending(span, std::move(holds));
  }
  if (holds.empty() && !direct_ && span->bytes <= limits_.largest_cached_block &&
      cached_bytes() <= limits_.cache_limit) {
    heap_.give_back(span, cache->spans);
  } else {
    free_.add_pending(span, std::move(holds), free_.fence(*cache));
  }
  free_.leave(*cache);
}

void CachingAllocator::make_idle(Span* span) noexcept {
  const bool too_large = direct_ || span->bytes > limits_.largest_cached_block;
  if (span->among_small) {
    span = heap_.give_back(span, among_small_);
    if (span->bytes < small_page_bytes && !limits_cache()) return;
    among_small_.remove(span);
  }
  span = heap_.give_back(span, heap_.idle());
  try {
    if (too_large) heap_.unmap_within(span);
    if (cached_bytes() > limits_.cache_limit) trim_to(limits_.cache_limit);
  } catch (const std::bad_alloc&) {
    // It stays cached.
  }
}

void CachingAllocator::collect_pending() {
  requests_since_collection_ = 0;
  if (free_.pending_blocks() == 0) return;
  for (Span* span : free_.take_finished()) make_idle(span);
  if (cached_bytes() > limits_.cache_limit && free_.empty_idle_streams()) {
    trim_to(limits_.cache_limit);
  }
}

void CachingAllocator::wait_for_pending(Lock& lock) {
  free_.fence_all();
  const std::vector<Event> holds = free_.pending_events();
  lock.unlock();  // The work that we wait for may itself need memory, or free some.
  try {
    for (const Event& event : holds) wait(event);
  } catch (...) {
    lock.lock();
    throw;
  }
  lock.lock();
  collect_pending();
  free_small_pages();
}

/// Makes idle all that can be without waiting.
void CachingAllocator::settle() {
  collect_pending();
  free_.empty_idle_streams();
  free_small_pages();
}

/// Holes that were too small for this request may stay so, as when an array grows at each step.
void CachingAllocator::trim_before_growth(std::size_t bytes) {
  const std::size_t demand = std::max(peak_demand_, in_use_bytes() + bytes);
  const std::size_t fair = std::max(demand + demand / 2, preallocated_bytes_) + 8 * mib;
  if (heap_.mapped_bytes() + bytes <= fair) return;
  heap_.trim({.at_most = fair - bytes, .at_least = preallocated_bytes_});
}

void CachingAllocator::trim_to(std::size_t cached) {
  heap_.trim({.at_most = in_use_bytes() + std::min(cached, cached_bytes())});
}

void CachingAllocator::preallocate(std::size_t bytes) {
  if (direct_ || bytes == 0) return;
  Lock lock(mutex_);
  const std::size_t peak = stats_.peak_live_bytes;
  Span* span = acquire(lock, bytes, std::nullopt);
  stats_.live_bytes -= span->bytes;
  stats_.peak_live_bytes = std::max(peak, stats_.live_bytes);
  heap_.open_to_all(span);
  heap_.give_back(span, heap_.idle());
  preallocated_bytes_ = bytes;
}

void CachingAllocator::trim(std::size_t keep) {
  const Lock lock(mutex_);
  settle();
  trim_to(keep);
}

void CachingAllocator::give_way_to(Device needy) {
  if (needy.kind() != device_.kind() || needy.ordinal() != device_.ordinal()) return;
  Lock lock(mutex_);
  wait_for_pending(lock);
  heap_.trim();
}

void CachingAllocator::reclaim() {
  const Lock lock(mutex_);
  settle();
  heap_.trim({.at_least = preallocated_bytes_});
}

MemoryStats CachingAllocator::stats() {
  const Lock lock(mutex_);
  collect_pending();
  MemoryStats stats = stats_;
  stats.pending_bytes = free_.pending_bytes();
  stats.cached_bytes = cached_bytes();
  stats.reserved_bytes = heap_.mapped_bytes();
  return stats;
}

void CachingAllocator::reset_peaks() {
  const Lock lock(mutex_);
  stats_.peak_live_bytes = stats_.live_bytes;
  stats_.peak_reserved_bytes = heap_.mapped_bytes();
}

MemoryLimits CachingAllocator::limits() {
  const Lock lock(mutex_);
  return limits_;
}

void CachingAllocator::set_limits(const MemoryLimits& limits) {
  const Lock lock(mutex_);
  limits_ = limits;
  settle();
  trim_to(limits.cache_limit);
  heap_.trim({.at_most = limits.memory_limit});
}

void CachingAllocator::throw_out_of_memory(std::size_t bytes) const {
  const bool limited = limits_.memory_limit != unlimited;
  throw OutOfMemory(fmt::format(
      "out of memory on {}: asked for {} with {} live, {} pending and {} cached, largest free "
      "block {}{}",
      name_, format_size(bytes), format_size(stats_.live_bytes), format_size(free_.pending_bytes()),
      format_size(cached_bytes()), format_size(free_.largest_free_bytes()),
      limited
          ? ", limit " + format_size(limits_.memory_limit) +
                (limits_.memory_limit < 2 * mib && !direct_ ? ", but it grows 2 MiB at a time" : "")
          : ""));
}

}  // namespace repliq::detail
