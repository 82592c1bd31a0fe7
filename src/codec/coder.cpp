#include "codec/coder.hpp"

#include <algorithm>

namespace repliq::detail {

DeltaCoder::DeltaCoder(Pools& pools, Device device, std::size_t largest_chunk)
    : backend_(pools.backend()), queue_(backend_.queue(device, Lane::background)) {
  const auto [on_device, pinned] = backend_.delta_scratch_bytes(largest_chunk);
  const std::size_t for_digest = backend_.digest_scratch_bytes(largest_chunk, 1);
  device_scratch_ = pools.on(device).allocate(std::max(on_device, for_digest));
  pinned_scratch_ = pools.pinned().allocate(std::max(pinned, for_digest));
}

DeltaCoder::~DeltaCoder() {
  if (std::uncaught_exceptions() == 0) return;
  const Event drained = record_or_never(backend_, queue_);
  device_scratch_.hold_until(drained);
  pinned_scratch_.hold_until(drained);
}

std::optional<DeltaInfo> DeltaCoder::encode(ConstBytes now, const std::byte* base,
                                            std::size_t width, std::byte* out) {
  const std::size_t bytes = backend_.find_delta(
      now.data(), base, {now.size() / width, width}, {out, room_for(now.size())},
      {device_scratch_.bytes(), pinned_scratch_.bytes()}, queue_);
  if (bytes == 0) return std::nullopt;
  return DeltaInfo{bytes, digest_of(now)};
}

bool DeltaCoder::apply(Bytes target, const std::byte* base, std::size_t width, ConstBytes delta,
                       std::uint64_t digest) {
  const DeltaShape shape{target.size() / width, width};
  std::size_t described = shape.tiles();
  if (described > delta.size() || delta.size() > room_for(target.size())) return false;
  for (std::size_t tile = 0; tile < shape.tiles(); ++tile) {
    described += shape.body_bytes(tile, static_cast<std::uint8_t>(delta[tile]));
  }
  if (described != delta.size()) return false;
  backend_.apply_delta(target.data(), base, shape, delta,
                       {device_scratch_.bytes(), pinned_scratch_.bytes()}, queue_);
  return digest_of(target) == digest;
}

std::uint64_t DeltaCoder::digest_of(ConstBytes values) {
  const DigestReader read =
      backend_.digest({&values, 1}, device_scratch_.bytes(), pinned_scratch_.bytes(), queue_);
  wait(backend_.record(queue_));
  return read()[0];
}

}  // namespace repliq::detail
