// In place of mpi/, for the wheel on a machine that has no Open MPI.

#include <repliq/interop.hpp>

#include "net/lone_endpoint.hpp"
#include "net/mpi/endpoint.hpp"

namespace repliq::detail {
namespace {

[[noreturn]] void refuse_communicator() {
  reject("a communicator needs Open MPI 4 or 5, whose libmpi.so.40 could not be loaded");
}

}  // namespace

std::unique_ptr<Endpoint> make_mpi_endpoint(MPI_Comm) { refuse_communicator(); }
std::unique_ptr<Endpoint> join_mpi_world() { return std::make_unique<LoneEndpoint>(); }

}  // namespace repliq::detail

MPI_Comm repliq::communicator_from_fortran(MPI_Fint) { detail::refuse_communicator(); }
void repliq::skip_mpi_finalize() noexcept {}
