#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "memory/pools.hpp"

// A pack crosses a network in chunks, each raw or coded, in a push and in a fetch alike.
namespace repliq::detail {

enum class Coding : std::uint8_t { raw, steps, planes };

/// Goes with a chunk's payload.
struct ChunkHeader {
  std::uint64_t bytes = 0;
  /// Unless it is raw, that of the chunk's values.
  std::uint64_t digest = 0;
  Coding coding = Coding::raw;
};

/// The older values that steps start from.
struct Base {
  /// Null if there are none.
  std::shared_ptr<const std::byte> start{};
  /// For a chunk on a GPU, any GPU of this rank's or the host. Otherwise the host.
  Device device{};
  Event ready{};

  Base from(std::size_t offset) const {
    return start ? Base{{start, start.get() + offset}, device, ready} : Base{};
  }
};

/// Some of a pack's bytes in one of this rank's replicas, aligned to 256 bytes.
struct Chunk {
  Bytes bytes;
  Device device;
  ElementType type;
  Base base{};
};

/// Coding fewer bytes would take longer than sending them.
inline constexpr std::size_t least_coded_bytes = 1024;

// These two block, and may throw OutOfMemory for a chunk on a GPU. The values and the base must be
// ready, and the payload's memory pinned.

/// Writes the chunk's shortest code to `out`, which is aligned and as long as the chunk. If a
/// sample shows that none would save much, it returns the header of a raw chunk.
ChunkHeader encode_chunk(Pools& pools, const Chunk& chunk, Bytes out);
/// Says whether a coded payload has given the chunk the header's digest. If not, the chunk holds
/// nothing of use.
bool decode_chunk(Pools& pools, const Chunk& chunk, const ChunkHeader& header, ConstBytes payload);

}  // namespace repliq::detail
