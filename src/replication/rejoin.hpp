#pragma once

#include <cstdint>
#include <set>

#include "replication/log/history.hpp"

// Carrying a store's arrays over into a new group.
namespace repliq::detail {

struct Succession {
  int writer;
  /// The highest version that any rank has.
  std::uint64_t newest;
  bool is_lazy;
};

struct Inheritance {
  VersionRef version;
  /// The ranks that answer for its packs from now on.
  std::set<int> owners;
};

/// Collective. Makes the next version from the writer's `head`, of the packs that the ranks hold
/// between them. For an immediate store, each then fetches what it lacks. Throws an AgreedError
/// if a version or an array would be lost.
Inheritance inherit(const Replicator& replicator, Call& call, const History& history,
                    const Version& head, const Succession& succession);

}  // namespace repliq::detail
