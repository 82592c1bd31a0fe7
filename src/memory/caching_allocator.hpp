#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <repliq/allocator.hpp>

#include "core/forks.hpp"
#include "core/spin_lock.hpp"
#include "core/units.hpp"
#include "memory/address_table.hpp"
#include "memory/block.hpp"
#include "memory/heap.hpp"
#include "memory/reclaimers.hpp"
#include "memory/stream_order.hpp"

namespace repliq::detail {

/// Lasting blocks of up to this size share pages that no larger block uses.
inline constexpr std::size_t small_block_bytes = mib;

struct AllocatorSetup {
  /// What memory this is, for errors.
  std::string name;
  std::unique_ptr<Upstream> upstream;
  MemoryLimits limits{};
  /// Whether each request goes to the upstream, and each free too.
  bool direct = false;
  /// Who else to take memory from before giving up.
  std::shared_ptr<const Reclaimers> reclaimers{};
  /// For a GPU's memory, whose streams it follows.
  std::shared_ptr<Backend> backend{};
  Device device{};
  /// Whether a forked child has a copy of the memory, from which it can go on allocating.
  bool inheritable = true;
};

/// A thread-safe, stream-ordered caching allocator over any upstream. Make it with make_shared.
class CachingAllocator final : public Reclaimable,
                               public std::enable_shared_from_this<CachingAllocator> {
 public:
  explicit CachingAllocator(AllocatorSetup setup);
  ~CachingAllocator() override;

  bool on_gpu() const noexcept { return !device_.is_host(); }

  /// Memory that is idle on every stream. Throws OutOfMemory, once nothing is left to reclaim.
  Block allocate(std::size_t bytes);
  /// The same, but empty rather than wait or reclaim.
  Block try_allocate(std::size_t bytes);
  /// As allocate, for a block that may outlive any number of later ones. Small ones share pages of
  /// their own, since each would otherwise split the hole that its large neighbours leave.
  Block allocate_lasting(std::size_t bytes);
  /// Whether there are `bytes` of idle memory, but not in one piece.
  bool is_fragmented_for(std::size_t bytes);
  /// Memory for work queued on `stream` from now on, to which it returns when dropped.
  Block allocate(std::size_t bytes, Stream stream);
  /// As the public Allocator. `hold` may be null.
  void* allocate_raw(std::size_t bytes, Stream stream);
  /// For host memory.
  void* allocate_aligned(std::size_t bytes, std::size_t alignment);
  void deallocate_raw(void* memory, Event hold);

  MemoryStats stats();
  void reset_peaks();
  MemoryLimits limits();
  void set_limits(const MemoryLimits& limits);

  void preallocate(std::size_t bytes);
  void trim(std::size_t keep);
  /// Trims all but what was preallocated.
  void reclaim();
  void purge() override { trim(0); }
  void give_way_to(Device needy) override;

 private:
  friend class Block;
  using Lock = std::unique_lock<SpinLock>;

  Block to_block(Span* span);
  Span* acquire(Lock& lock, std::size_t bytes, std::optional<Stream> stream);
  Span* hand_out(Span* span, StreamCache* cache) noexcept;
  Span* acquire_slowly(Lock& lock, std::size_t bytes, StreamCache* cache);
  Span* find_or_grow(std::size_t bytes, StreamCache* cache);
  void release(Span* span, std::vector<Event>&& holds) noexcept;
  void make_idle(Span* span) noexcept;
  void collect_pending();
  void wait_for_pending(Lock& lock);
  void settle();
  void refuse_if_forked() const;
  Span* take_among_small(std::size_t bytes);
  Span* take_rest_of_small_page(std::size_t bytes);
  void free_small_pages() noexcept;
  void trim_before_growth(std::size_t bytes);
  void trim_if_shrunk();
  void trim_to(std::size_t cached);

  bool limits_cache() const noexcept {
    return limits_.cache_limit != unlimited || limits_.largest_cached_block != unlimited;
  }
  std::size_t in_use_bytes() const noexcept { return stats_.live_bytes + free_.pending_bytes(); }
  std::size_t cached_bytes() const noexcept { return heap_.mapped_bytes() - in_use_bytes(); }
  [[noreturn]] void throw_out_of_memory(std::size_t bytes) const;

  const std::string name_;
  const bool direct_;
  const std::shared_ptr<const Reclaimers> reclaimers_;
  const std::shared_ptr<Backend> backend_;
  const Device device_;
  const bool inheritable_;
  const HomeProcess home_;

  SpinLock mutex_;
  MemoryLimits limits_;
  MemoryStats stats_;
  std::size_t preallocated_bytes_ = 0;
  /// The most that was in use after the heap had grown.
  std::size_t peak_demand_ = 0;
  /// A stretch of requests for lasting blocks, and the least and the most in use during it.
  struct {
    int requests = 0;
    std::size_t least = 0;
    std::size_t most = 0;
  } lately_;
  std::size_t requests_since_collection_ = 0;
  AddressTable raw_blocks_;
  /// The free parts of the pages that small lasting blocks share.
  FreeIndex among_small_;
  Heap heap_;
  StreamOrder free_;
};

}  // namespace repliq::detail
