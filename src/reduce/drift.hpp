#pragma once

#include <span>

#include <repliq/average.hpp>

#include "group/group.hpp"
#include "model/local_state.hpp"

namespace repliq::detail {

/// Collective. Compares working copies bit for bit, and names those that differ from most.
VerifyReport find_drift(LocalState& local, Group& group,
                        std::span<const Contribution> contributions);

}  // namespace repliq::detail
