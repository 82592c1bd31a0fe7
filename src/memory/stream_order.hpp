#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "core/thread_serial.hpp"
#include "device/backend.hpp"
#include "memory/heap.hpp"

namespace repliq::detail {

/// Memory that one stream has freed, and may use again at once.
///
/// A handle says which stream it is only while that stream lives, which it must while it has a
/// live block. So the cache ends with the last one, unless the stream is one that never dies.
struct StreamCache {
  Stream stream;
  /// The thread, for a handle that means another stream on each.
  std::uint64_t thread = 0;
  std::size_t live_blocks = 0;
  FreeIndex spans;
};

/// Knows, for memory that has been freed, which queued work may still use it. A span is idle, in
/// the cache of one stream, or pending on events. Not thread-safe.
class StreamOrder {
 public:
  /// `backend` may be null for host memory, which has no stream caches.
  StreamOrder(Heap& heap, std::shared_ptr<Backend> backend, Device device);

  /// Counts a live block in the cache of `stream`, until leave.
  StreamCache& enter(Stream stream) {
    const std::uint64_t thread = is_per_thread(stream) ? thread_serial() : 0;
    if (recent_ == nullptr || recent_->stream != stream || recent_->thread != thread) {
      recent_ = &find_or_add(stream, thread);
    }
    ++recent_->live_blocks;
    return *recent_;
  }
  void leave(StreamCache& cache) noexcept {
    if (--cache.live_blocks == 0 && !is_built_in(cache.stream)) retire(cache);
  }
  /// Happens after the work now on the cache's stream, or never if that cannot be known.
  Event fence(const StreamCache& cache) const noexcept;

  void add_pending(Span* span, std::vector<Event> holds, Event one_more = nullptr) noexcept;
  std::size_t pending_blocks() const noexcept { return pending_.size(); }
  std::size_t pending_bytes() const noexcept { return pending_bytes_; }
  std::vector<Event> pending_events() const;
  /// Removes the pending spans whose events have all happened, and returns them.
  std::vector<Span*> take_finished();

  /// Makes the caches of streams that have no work left idle. Says whether there were any.
  bool empty_idle_streams();
  /// Makes the caches of all streams pending.
  void fence_all() noexcept;
  /// Forgets the caches of streams that may be dead, as their blocks were never freed.
  void forget_user_streams() noexcept;
  /// Finds `bytes` in another cache or a pending span, makes the stream wait for the work that may
  /// still use them, and takes them. Null if there are none.
  Span* take_over_one(StreamCache& cache, std::size_t bytes);
  /// The same for neighbouring spans wherever they are, which takes a look at all of them.
  Span* take_over_run(StreamCache& cache, std::size_t bytes);

  std::size_t largest_free_bytes() const;

 private:
  StreamCache& find_or_add(Stream stream, std::uint64_t thread);
  void make_pending(StreamCache& cache) noexcept;
  void retire(StreamCache& cache) noexcept;
  Queue queue_of(const StreamCache& cache) const noexcept {
    return for_any_thread({device_, cache.stream});
  }
  std::vector<const FreeIndex*> open_indexes() const;
  Span* find_run(std::size_t bytes) const;
  Span* take_over(StreamCache& cache, Span* first, std::size_t bytes);
  std::vector<Event> remove_pending(Span* span) noexcept;

  Heap& heap_;
  std::shared_ptr<Backend> backend_;
  Device device_;
  std::vector<std::unique_ptr<StreamCache>> caches_;
  /// An empty cache, as making one costs more than an event.
  std::unique_ptr<StreamCache> spare_;
  StreamCache* recent_ = nullptr;
  std::unordered_map<Span*, std::vector<Event>> pending_;
  /// Those of them that can be waited for. They do not merge.
  FreeIndex awaitable_;
  std::size_t pending_bytes_ = 0;
};

}  // namespace repliq::detail
