#pragma once

#include <repliq/report.hpp>

#include "store/runtime.hpp"
#include "store/version.hpp"

namespace repliq::detail {

/// Collective, on a version that every rank has. Compares each replica with the one on the first
/// device of the `reference` rank.
VerifyReport verify_replicas(Call& call, Runtime& runtime, const Version& version, int reference);

}  // namespace repliq::detail
