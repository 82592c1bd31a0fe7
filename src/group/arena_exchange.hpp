#pragma once

#include <map>
#include <memory>
#include <vector>

#include "group/call.hpp"
#include "memory/shared_arena.hpp"

namespace repliq::detail {

struct SharedMemory {
  /// For each rank, the lowest rank of its domain: the ranks that can all read each other's arenas.
  std::vector<int> domain_of;
  /// The same for the replicas that devices read. A rank with GPUs shares none of those.
  std::vector<int> device_domain_of;
  /// Null if this rank is alone in its domain.
  std::shared_ptr<SharedArena> own;
  /// Those of the domain's other ranks.
  std::map<int, std::shared_ptr<SharedArena>> others;
};

/// Collective. Each rank that is `willing` makes an arena unless it has its `own`, and passes its
/// descriptor to the others of its node over a Unix socket. Where that fails, as between
/// containers, it logs why and leaves those ranks in different domains. Ranks with GPUs share only
/// with each other.
SharedMemory exchange_arenas(Call& call, const Log& log, bool willing, bool has_gpus,
                             std::shared_ptr<SharedArena> own);

}  // namespace repliq::detail
