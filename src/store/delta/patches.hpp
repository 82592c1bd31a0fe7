#pragma once

#include <memory>
#include <optional>

#include "store/delta/coder.hpp"
#include "store/manifest.hpp"
#include "store/runtime.hpp"

// Deltas in immediate mode, where every rank has the same base.
namespace repliq::detail {

/// The root's side: finds deltas, one pack at a time, and keeps them as one run of bytes.
class PatchWriter {
 public:
  PatchWriter(Runtime& runtime, Call& call) : runtime_(runtime), call_(call) {}

  /// Says whether the pack is better sent as a delta. Both must be filled.
  bool add(const Pack& pack, const Pack& base, std::size_t width);
  Message take() { return writer_.take(); }

 private:
  Runtime& runtime_;
  Call& call_;
  MessageWriter writer_;
};

/// Collective. Sends the root's `deltas`, and builds the patched packs of `shipment` from them on
/// every rank. If a digest is wrong anywhere, it sends them whole.
void deliver_patches(Runtime& runtime, Call& call, const Shipment& shipment, Message deltas,
                     int root);

}  // namespace repliq::detail
