#pragma once

#include <memory>

#include <mpi.h>

#include "net/endpoint.hpp"

namespace repliq::detail {

/// An endpoint on a private duplicate of `communicator`. Collective, and without a deadline, like
/// MPI's own start-up. Unless it is closed in an orderly way, MPI is not finalized at exit.
std::unique_ptr<Endpoint> make_mpi_endpoint(MPI_Comm communicator);

/// The same on MPI_COMM_WORLD. In a build without MPI, that is this process alone.
std::unique_ptr<Endpoint> join_mpi_world();

}  // namespace repliq::detail
