#include "codec/chunk.hpp"

#include <algorithm>

namespace repliq::detail {
namespace {

/// The memory that a backend needs to find or apply the delta of a chunk, and to take its digest.
class Scratch {
 public:
  Scratch(Pools& pools, const Chunk& chunk)
      : backend(pools.backend_of(chunk.device)),
        queue(backend.queue(chunk.device, Lane::background)) {
    const auto [for_delta, pinned_for_delta] = backend.delta_scratch_bytes(chunk.bytes.size());
    const std::size_t for_digest = backend.digest_scratch_bytes(chunk.bytes.size(), 1);
    on_device = pools.on(chunk.device).allocate(std::max(for_delta, for_digest));
    pinned = pools.pinned().allocate(std::max(pinned_for_delta, for_digest));
  }
  ~Scratch() {
    if (std::uncaught_exceptions() == 0) return;
    const Event drained = record_or_never(backend, queue);
    on_device.hold_until(drained);
    pinned.hold_until(drained);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::uint64_t digest_of(ConstBytes values) const {
    const DigestReader read =
        backend.digest({&values, 1}, on_device.bytes(), pinned.bytes(), queue);
    wait(backend.record(queue));
    return read()[0];
  }

  Backend& backend;
  const Queue queue;
  Block on_device;
  Block pinned;
};

DeltaShape shape_of(const Chunk& chunk) {
  return {chunk.bytes.size() / chunk.element_bytes, chunk.element_bytes};
}

}  // namespace

std::optional<ChunkHeader> encode_delta(Pools& pools, const Chunk& chunk, std::byte* out) {
  Scratch scratch(pools, chunk);
  const std::size_t bytes = scratch.backend.find_delta(
      chunk.bytes.data(), chunk.base, shape_of(chunk), {out, room_for_delta(chunk.bytes.size())},
      {scratch.on_device.bytes(), scratch.pinned.bytes()}, scratch.queue);
  if (bytes == 0) return std::nullopt;
  return ChunkHeader{bytes, scratch.digest_of(chunk.bytes)};
}

bool apply_delta(Pools& pools, const Chunk& chunk, ConstBytes delta, std::uint64_t digest) {
  const DeltaShape shape = shape_of(chunk);
  std::size_t described = shape.tiles();
  if (described > delta.size() || delta.size() > room_for_delta(chunk.bytes.size())) return false;
  for (std::size_t tile = 0; tile < shape.tiles(); ++tile)
    described += shape.body_bytes(tile, static_cast<std::uint8_t>(delta[tile]));
  if (described != delta.size()) return false;
  Scratch scratch(pools, chunk);
  scratch.backend.apply_delta(chunk.bytes.data(), chunk.base, shape, delta,
                              {scratch.on_device.bytes(), scratch.pinned.bytes()}, scratch.queue);
  return scratch.digest_of(chunk.bytes) == digest;
}

bool decode_chunk(LocalState& local, const Chunk& chunk, ChunkHeader header, PinnedSlot& slot,
                  std::size_t offset) {
  if (header.bytes == chunk.bytes.size()) {
    slot.upload(chunk.bytes,
                local.pools->backend_of(chunk.device).queue(chunk.device, Lane::background),
                offset);
  } else if (apply_delta(*local.pools, chunk, slot.bytes().subspan(offset, header.bytes),
                         header.digest)) {
    local.traffic().bytes_saved_by_deltas += chunk.bytes.size() - header.bytes;
  } else {
    ++local.traffic().deltas_rejected;
    return false;
  }
  return true;
}

}  // namespace repliq::detail
