#include "memory/allocator.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include <repliq/options.hpp>

#include "core/fail.hpp"
#include "core/units.hpp"

namespace repliq::detail {

Block::~Block() {
  if (span_ != nullptr) allocator_->release(span_, std::move(holds_));
}

bool Block::adjoins(const Block& next) const noexcept {
  return *this && next && span_->segment == next.span_->segment && span_->end() == next.data();
}

void Block::hold_until(Event event) noexcept {
  if (!event || span_ == nullptr) return;
  try {
    holds_.push_back(std::move(event));
  } catch (const std::bad_alloc&) {
    span_ = nullptr;  // Leaking it is safe, and reusing it early is not.
  }
}

Block Block::split(std::size_t bytes) {
  bytes = round_up(bytes, block_alignment);
  if (bytes == 0) return std::move(*this);
  Block rest;
  if (bytes >= size()) return rest;
  const std::lock_guard lock(allocator_->mutex_);
  rest.span_ = allocator_->heap_.split(span_, bytes);
  rest.allocator_ = allocator_;
  return rest;
}

void Block::swap(Block& other) noexcept {
  allocator_.swap(other.allocator_);
  std::swap(span_, other.span_);
  holds_.swap(other.holds_);
}

Allocator::Allocator(std::string name, std::unique_ptr<Upstream> upstream, std::size_t limit)
    : name_(std::move(name)), limit_(limit), heap_(std::move(upstream)) {}

Allocator::~Allocator() {
  try {
    std::unique_lock lock(mutex_);
    wait_for_pending(lock);
  } catch (const std::exception&) {
    // The GPU has faulted, so its blocks stay mapped.
  }
}

Block Allocator::allocate(std::size_t bytes) {
  Block block;
  if (bytes == 0) return block;
  std::unique_lock lock(mutex_);
  if (bytes > std::numeric_limits<std::size_t>::max() / 2) throw_out_of_memory(bytes);
  const std::size_t rounded = round_up(bytes, block_alignment);

  // Looking at every pending block on every request would be quadratic.
  if (++requests_since_collection_ > pending_.size() / 8) collect_pending();
  Span* span = find_or_grow(rounded);
  if (span == nullptr) {
    wait_for_pending(lock);
    span = find_or_grow(rounded);
  }
  if (span == nullptr) {
    heap_.trim();
    span = find_or_grow(rounded);
  }
  if (span == nullptr) {
    heap_.trim();  // A failed growth may have mapped a part.
    throw_out_of_memory(bytes);
  }

  stats_.live_bytes += rounded;
  stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes);
  block.allocator_ = shared_from_this();
  block.span_ = span;
  return block;
}

Span* Allocator::find_or_grow(std::size_t bytes) {
  Span* span = heap_.take(bytes);
  if (span == nullptr && !pending_.empty()) {
    collect_pending();
    span = heap_.take(bytes);
  }
  if (span != nullptr) {
    ++stats_.hits;
    return span;
  }
  if (!heap_.grow(bytes, limit_ - heap_.mapped_bytes())) return nullptr;
  ++stats_.misses;
  stats_.peak_reserved_bytes = std::max(stats_.peak_reserved_bytes, heap_.mapped_bytes());
  return heap_.take(bytes);
}

void Allocator::release(Span* span, std::vector<Event> holds) noexcept {
  const std::lock_guard lock(mutex_);
  stats_.live_bytes -= span->bytes;
  if (holds.empty()) return heap_.give_back(span);
  stats_.pending_bytes += span->bytes;
  try {
    pending_.push_back({span, std::move(holds)});
  } catch (const std::bad_alloc&) {
    // It stays pending for good.
  }
}

void Allocator::collect_pending() {
  requests_since_collection_ = 0;
  // Asking may throw, so it comes before anything changes hands.
  for (Pending& block : pending_) {
    while (!block.holds.empty() && done(block.holds.back())) block.holds.pop_back();
  }
  std::erase_if(pending_, [&](const Pending& block) {
    if (!block.holds.empty()) return false;
    stats_.pending_bytes -= block.span->bytes;
    heap_.give_back(block.span);
    return true;
  });
}

void Allocator::wait_for_pending(std::unique_lock<std::mutex>& lock) {
  std::vector<Event> holds;
  for (const Pending& block : pending_) {
    holds.insert(holds.end(), block.holds.begin(), block.holds.end());
  }
  lock.unlock();  // The work that we wait for may itself need memory, or free some.
  for (const Event& event : holds) wait(event);
  lock.lock();
  collect_pending();
}

void Allocator::purge() {
  const std::lock_guard lock(mutex_);
  collect_pending();
  heap_.trim();
}

MemoryStats Allocator::stats() {
  const std::lock_guard lock(mutex_);
  collect_pending();
  return stats_while_locked();
}

MemoryStats Allocator::stats_while_locked() const {
  MemoryStats stats = stats_;
  stats.reserved_bytes = heap_.mapped_bytes();
  stats.cached_bytes = stats.reserved_bytes - stats.live_bytes - stats.pending_bytes;
  return stats;
}

void Allocator::throw_out_of_memory(std::size_t bytes) const {
  const MemoryStats stats = stats_while_locked();
  const bool limited = limit_ != std::numeric_limits<std::size_t>::max();
  throw OutOfMemory(fmt::format(
      "out of memory on {}: asked for {} with {} live, {} pending and {} cached, largest free "
      "block {}{}",
      name_, format_size(bytes), format_size(stats.live_bytes), format_size(stats.pending_bytes),
      format_size(stats.cached_bytes), format_size(heap_.largest_free_bytes()),
      limited ? ", limit " + format_size(limit_) : ""));
}

}  // namespace repliq::detail
