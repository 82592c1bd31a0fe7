#pragma once

#include <string>
#include <vector>

#include "replication/push/push.hpp"

namespace repliq::detail {

/// Collective. Gets the packs of `update` to every rank, each in its own tier. With
/// `lent_only`, it leaves out the packs that do not come from lent arrays. Returns the transports.
std::vector<std::string> push_update(LocalState& local, Call& call, const Update& update,
                                     const PushSources& sources, bool lent_only);

}  // namespace repliq::detail
