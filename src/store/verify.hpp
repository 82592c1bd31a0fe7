#pragma once

#include <optional>

#include <repliq/report.hpp>

#include "store/runtime.hpp"
#include "store/version.hpp"

namespace repliq::detail {

/// Collective, on a version that every rank has. Compares the replicas that are resident, and with
/// `repair` rewrites those that differ. `writer` must have every array; in a lazy store
/// there is none that does.
VerifyReport verify_replicas(Call& call, Runtime& runtime, const Version& version,
                             std::optional<int> writer, bool repair);

/// What an array with that `digest` adds to the digest of a store.
std::uint64_t digest_term_of_array(std::string_view name, DType dtype, const Shape& shape,
                                   std::uint64_t digest);

}  // namespace repliq::detail
