#pragma once

#include "group/call.hpp"
#include "model/local_state.hpp"
#include "model/manifest.hpp"

// The packs of a push that travel as deltas, against a version that every rank has.
namespace repliq::detail {

/// On the root: moves the packs that are better sent so to the update's patches, and returns their
/// chunks. The bytes of `unread` may still be in their sources.
Message find_patches(LocalState& local, Call& call, Update& update, const Version& base,
                     const Packs& unread);

/// Collective. Sends the root's `chunks`, and builds the update's patched packs from them on every
/// rank. If a digest is wrong anywhere, it sends them whole.
void deliver_patches(LocalState& local, Call& call, const Update& update, Message chunks, int root);

}  // namespace repliq::detail
