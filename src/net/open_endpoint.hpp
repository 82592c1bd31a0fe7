#pragma once

#include <memory>
#include <optional>

#include <mpi.h>

#include <repliq/options.hpp>

#include "net/endpoint.hpp"

namespace repliq::detail {

/// Collective. Finds a context's ranks by the first of these that is given: a communicator, the
/// wish to be alone, an all-gather, a rendezvous address, and otherwise MPI's world.
std::unique_ptr<Endpoint> open_endpoint(std::optional<MPI_Comm> communicator,
                                        const Options& options);

}  // namespace repliq::detail
