#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "store/runtime.hpp"

namespace repliq::detail {

/// For each of this rank's replicas and each revision, a digest of the bytes that are really there,
/// or none if it is not resident.
using Digests = std::vector<std::vector<std::optional<std::uint64_t>>>;

Digests digest_replicas(Call& call, Runtime& runtime,
                        const std::vector<const Revision*>& revisions);

/// Gives each of this rank's new packs its digest_at_commit, from the bytes that `queue` finds.
void record_digests(Pools& pools, const Packs& packs, Queue queue);

}  // namespace repliq::detail
