#pragma once

#include <deque>
#include <span>

#include "io/file.hpp"
#include "replication/push/stripes.hpp"

namespace repliq::detail {

/// Collective. Finds the ranks that can open the very `files` that the root has open, and leaves
/// those open in `opened`.
///
/// Equal names, sizes and times prove nothing, as each node may have a file of its own under that
/// name. So the root takes a shared lock on one byte far past each file's end, chosen at random,
/// and a rank counts only if it finds that lock on every file.
Readers find_ranks_that_share(Call& call, std::span<const InputFile* const> files, int root,
                              std::deque<InputFile>& opened);

}  // namespace repliq::detail
