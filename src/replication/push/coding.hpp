#pragma once

#include "group/group.hpp"
#include "model/manifest.hpp"
#include "replication/bases.hpp"

// Whether a push is coded, and from which bases.
namespace repliq::detail {

/// Whether an immediate store's writer should keep what it replaces until its next push.
bool pushes_steps(const LocalState& local, const Group& group);

/// On the root: sets the update's `coded` and `bases`. A base is what the array has in `head`, or
/// had when it was last pushed.
void choose_coding(const LocalState& local, const Group& group, const Bases& bases,
                   const Version& head, Update& update);

}  // namespace repliq::detail
