#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "replication/log/history.hpp"

// Carrying a store's arrays over into a new group.
namespace repliq::detail {

struct Succession {
  /// The number of the version to make, which is above that of any rank's.
  std::uint64_t number;
  bool is_lazy;
  /// This rank's head.
  VersionRef head;
  /// The versions that this rank can offer, which a newcomer has none of.
  std::vector<VersionRef> offers;
  /// Is told the newest version that any rank offers, the one that is chosen, and whether all its
  /// arrays are there. It runs on all ranks before the call can end on any.
  std::function<void(std::uint64_t, std::uint64_t, bool)> on_choice;
};

struct Inheritance {
  VersionRef version;
  /// The ranks that answer for its packs from now on.
  std::set<int> owners;
};

/// Collective. Makes the next version from the newest whose packs the ranks hold between them. If
/// there is none, it takes the newest of all, and marks the packs that are lost. For an immediate
/// store, each rank then fetches what it lacks.
Inheritance inherit(const Replicator& replicator, Call& call, const History& history,
                    const Succession& succession);

}  // namespace repliq::detail
