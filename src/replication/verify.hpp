#pragma once

#include <optional>

#include <repliq/report.hpp>

#include "group/call.hpp"
#include "model/local_state.hpp"
#include "model/version.hpp"

namespace repliq::detail {

/// Collective, on a version that every rank has. Compares the replicas that are resident, and with
/// `repair` rewrites those that differ. `writer` must have every array; in a lazy store
/// there is none that does.
VerifyReport verify_replicas(Call& call, LocalState& local, const Version& version,
                             std::optional<int> writer, bool repair);

}  // namespace repliq::detail
