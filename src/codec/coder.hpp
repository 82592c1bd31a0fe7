#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "memory/pools.hpp"

namespace repliq::detail {

/// What a receiver needs besides a delta's bytes.
struct DeltaInfo {
  std::size_t bytes;
  /// Of the new values.
  std::uint64_t digest;
};

/// Finds and applies the deltas of chunks that lie on one device, aligned to 16 bytes and ready.
/// Deltas lie in pinned memory. Each call blocks.
class DeltaCoder {
 public:
  DeltaCoder(Pools& pools, Device device, std::size_t largest_chunk);
  ~DeltaCoder();
  DeltaCoder(const DeltaCoder&) = delete;
  DeltaCoder& operator=(const DeltaCoder&) = delete;

  /// A delta above this size would save less time than it takes.
  static std::size_t room_for(std::size_t chunk_bytes) { return chunk_bytes / 2; }

  /// Writes the delta to `out`, unless it needs more than room_for(now.size()).
  std::optional<DeltaInfo> encode(ConstBytes now, const std::byte* base, std::size_t width,
                                  std::byte* out);
  /// Says whether `target` now has the digest. If not, it holds nothing of use.
  bool apply(Bytes target, const std::byte* base, std::size_t width, ConstBytes delta,
             std::uint64_t digest);

 private:
  std::uint64_t digest_of(ConstBytes values);

  Backend& backend_;
  Queue queue_;
  Block device_scratch_;
  Block pinned_scratch_;
};

}  // namespace repliq::detail
