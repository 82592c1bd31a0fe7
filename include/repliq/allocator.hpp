#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <memory_resource>

#include <repliq/device.hpp>
#include <repliq/export.hpp>

namespace repliq {

namespace detail {
class CachingAllocator;
class Pools;
}  // namespace detail

inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// What one allocator holds. Reserved bytes are the sum of live, pending and cached bytes.
struct MemoryStats {
  std::size_t live_bytes = 0;
  /// Freed, but still used by queued GPU work or by another rank.
  std::size_t pending_bytes = 0;
  std::size_t cached_bytes = 0;
  std::size_t reserved_bytes = 0;
  std::size_t peak_live_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  /// Requests that the cache served, and those that needed more memory from the system.
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
};

/// One allocator's own values for the Options of these names.
struct MemoryLimits {
  std::size_t memory_limit = unlimited;
  /// Past this, freed memory goes back to the system, unless a live block shares its pages.
  std::size_t cache_limit = unlimited;
  /// A larger block goes back to the system when it is freed.
  std::size_t largest_cached_block = unlimited;

  friend bool operator==(const MemoryLimits&, const MemoryLimits&) = default;
};

/// A handle to one of a context's caching allocators, for raw memory. Any thread may use it. The
/// memory lasts no longer than the context and the last such handle.
class REPLIQ_API Allocator {
 public:
  /// Aligned to 256 bytes, and null for none. On a GPU it is ready for work queued on `stream` from
  /// now on, and the stream must outlive it. Throws OutOfMemory.
  void* allocate(std::size_t bytes, Stream stream = {}) const;
  /// Frees memory after the work now queued on the stream that it was allocated for. Throws, and
  /// changes nothing, if it was freed already or did not come from allocate.
  void deallocate(void* memory) const;
  /// The same, and also after the work now queued on another stream. Pinned memory needs this
  /// form. The stream belongs to this handle's GPU, or else to the thread's current one.
  void deallocate(void* memory, Stream last_user) const;

  MemoryStats stats() const;
  /// Sets both peaks to what is held now.
  void reset_peaks() const;
  MemoryLimits limits() const;
  void set_limits(const MemoryLimits& limits) const;

  /// Takes `bytes` from the system in one stretch now, and keeps as much through later reclaims.
  void preallocate(std::size_t bytes) const;
  /// Gives idle cached memory back to the system, until `keep` bytes are left.
  void trim(std::size_t keep = 0) const;

 private:
  friend class MemoryManager;
  friend class HostResource;
  Allocator(std::shared_ptr<detail::Pools> pools, detail::CachingAllocator& allocator,
            Device device);

  std::shared_ptr<detail::Pools> pools_;
  detail::CachingAllocator* allocator_;
  Device device_;
};

/// Lets std::pmr containers use host or pinned memory. They free at once, so GPU work on their
/// memory must be done by then. A bad deallocation is logged, not thrown.
class REPLIQ_API HostResource final : public std::pmr::memory_resource {
 public:
  /// Throws if `allocator` serves a GPU's memory.
  explicit HostResource(Allocator allocator);

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* memory, std::size_t bytes, std::size_t alignment) override;
  bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override;

  Allocator allocator_;
};

}  // namespace repliq
