#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "memory/staging.hpp"
#include "model/local_state.hpp"

// A pack crosses a network in chunks, each whole or as a delta, in a push and in a fetch alike.
namespace repliq::detail {

/// Some of a pack's bytes on one of this rank's devices, aligned to 16 bytes and ready.
struct Chunk {
  Bytes bytes;
  Device device;
  /// The same part of the pack that a delta starts from, or null.
  const std::byte* base;
  std::size_t element_bytes;
};

/// Goes with a chunk's payload, which is a delta if it is shorter than the chunk.
struct ChunkHeader {
  std::uint64_t bytes;
  /// For a delta, that of the whole chunk.
  std::uint64_t digest = 0;
};

/// A delta above this size would save less time than it takes.
inline std::size_t room_for_delta(std::size_t chunk_bytes) { return chunk_bytes / 2; }

/// Writes the chunk's delta to pinned memory at `out`, unless it needs more than its room. Blocks.
std::optional<ChunkHeader> encode_delta(Pools& pools, const Chunk& chunk, std::byte* out);
/// Says whether `delta`, which lies in pinned memory, has given the chunk that digest. If not, the
/// chunk holds nothing of use. Blocks.
bool apply_delta(Pools& pools, const Chunk& chunk, ConstBytes delta, std::uint64_t digest);

/// Fills the chunk from payload of either form at `offset` of `slot`, once that is idle. Counts
/// deltas, and says whether the chunk is right.
bool decode_chunk(LocalState& local, const Chunk& chunk, ChunkHeader header, PinnedSlot& slot,
                  std::size_t offset = 0);

/// Whether to look for deltas, for bytes that do or do not cross between nodes through an endpoint.
inline bool deltas_pay(const LocalState& local, bool across_nodes) noexcept {
  // About the rate at which one core finds a delta, or applies one.
  constexpr double as_fast_as_deltas = 3e9;
  if (local.settings.deltas != Deltas::automatic) return local.settings.deltas == Deltas::always;
  return across_nodes && local.traffic().link_rate < as_fast_as_deltas;
}

}  // namespace repliq::detail
