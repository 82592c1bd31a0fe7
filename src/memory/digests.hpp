#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "memory/pools.hpp"

namespace repliq::detail {

/// The digests of some runs of bytes, which a queue may still be working out. Thread-safe.
class PendingDigests {
 public:
  /// The runs lie on the queue's device, aligned to 16 bytes, and must last until `finished`.
  PendingDigests(Pools& pools, std::span<const ConstBytes> runs, Queue queue);

  const Event& finished() const noexcept { return finished_; }
  /// Blocks until then.
  const std::vector<std::uint64_t>& get();

 private:
  Block pinned_;
  DigestReader read_;
  Event finished_;
  std::once_flag once_;
  std::vector<std::uint64_t> digests_;
};

/// Of each array's logical values, after the work on `stream`. The arrays of a device that a kernel
/// can read in place share one launch. Only the function that it returns waits for a GPU.
DigestReader start_digests(Pools& pools, std::span<const Array> arrays, Stream stream);
/// Likewise, but the host's arrays get a faster hash, on that many threads.
DigestReader start_checksums(Pools& pools, std::span<const Array> arrays, Stream stream,
                             std::size_t threads);
/// The same for one array. Blocks.
std::uint64_t digest_values(Pools& pools, const Array& array, Stream stream);

}  // namespace repliq::detail
