#pragma once

#include "model/pack.hpp"

namespace repliq::detail {

/// Gives each of this rank's new packs its digest_at_commit, from the bytes that `queue` finds.
void record_digests(Pools& pools, const Packs& packs, Queue queue);

}  // namespace repliq::detail
