#pragma once

#include <cstddef>
#include <cstdint>

#include <repliq/array.hpp>
#include <repliq/device.hpp>
#include <repliq/export.hpp>

namespace repliq {

namespace detail {
class Pools;
}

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

/// A context's caching allocators. Any thread may use it, and no call is collective.
class REPLIQ_API MemoryManager {
 public:
  explicit MemoryManager(detail::Pools& pools) : pools_(&pools) {}

  /// A writable, uninitialized array. When its last handle goes, the memory is reused only after
  /// the work then queued on `stream`, which must outlive it. Throws OutOfMemory.
  Array allocate(DType dtype, const Shape& shape, Device device = {}, Stream stream = {});

  /// Copies the values of `source` into the contiguous `target`, of the same dtype and shape,
  /// after the work queued on `stream`. The stream belongs to the source's GPU, or else to the
  /// target's. Returns when the copy is done.
  void copy(const Array& target, const Array& source, Stream stream = {});
  /// A contiguous, writable copy of `source` on `device`.
  Array clone(const Array& source, Device device = {}, Stream stream = {});

  /// The allocator of a device. On a GPU it also holds the replicas.
  MemoryStats stats(Device device) const;
  /// The allocator of the host replicas that this rank holds for its node.
  MemoryStats shared_stats() const;
  /// Gives cached memory back to the system.
  void purge();

 private:
  detail::Pools* pools_;
};

}  // namespace repliq
