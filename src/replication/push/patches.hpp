#pragma once

#include <memory>
#include <optional>

#include "codec/coder.hpp"
#include "group/fabric.hpp"
#include "model/local_state.hpp"
#include "model/manifest.hpp"

// Deltas in immediate mode, where every rank has the same base.
namespace repliq::detail {

/// The root's side: finds deltas, one pack at a time, and keeps them as one run of bytes.
class PatchWriter {
 public:
  PatchWriter(LocalState& local, Call& call) : local_(local), call_(call) {}

  /// Says whether the pack is better sent as a delta. Both must be filled.
  bool add(const Pack& pack, const Pack& base, std::size_t width);
  Message take() { return writer_.take(); }

 private:
  LocalState& local_;
  Call& call_;
  MessageWriter writer_;
};

/// Collective. Sends the root's `deltas`, and builds the patched packs of `plan` from them on
/// every rank. If a digest is wrong anywhere, it sends them whole.
void deliver_patches(LocalState& local, Call& call, const PushPlan& plan, Message deltas, int root);

}  // namespace repliq::detail
