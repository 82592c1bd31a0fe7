// In place of mpi/, for the wheel on a machine that has no Open MPI.

#include <array>
#include <climits>

#include <unistd.h>

#include <repliq/interop.hpp>

#include "net/mpi/endpoint.hpp"

namespace repliq::detail {
namespace {

[[noreturn]] void refuse_communicator() {
  reject("a communicator needs Open MPI 4 or 5, whose libmpi.so.40 could not be loaded");
}

/// The endpoint of a process that has no peers.
class LoneEndpoint final : public Endpoint {
 public:
  LoneEndpoint() {
    std::array<char, HOST_NAME_MAX + 1> host{};
    gethostname(host.data(), HOST_NAME_MAX);
    peers_ = {0, 0, {{"", host.data()}}};
  }

  const Peers& peers() const noexcept override { return peers_; }
  Meter& meter_in(Traffic& traffic) const noexcept override { return traffic.tcp; }
  Request send(std::span<const std::byte>, int to, Tag) override {
    reject("there is no rank {}", to);
  }
  Request receive(std::span<std::byte>, int from, Tag) override {
    reject("there is no rank {}", from);
  }
  std::optional<Incoming> next_message(Tag) override { return std::nullopt; }
  void poll(std::span<Request>) override {}
  void close(bool) noexcept override {}

 private:
  Peers peers_;
};

}  // namespace

std::unique_ptr<Endpoint> make_mpi_endpoint(MPI_Comm) { refuse_communicator(); }
std::unique_ptr<Endpoint> make_mpi_endpoint(MpiRanks) { return std::make_unique<LoneEndpoint>(); }

}  // namespace repliq::detail

MPI_Comm repliq::communicator_from_fortran(MPI_Fint) { detail::refuse_communicator(); }
void repliq::skip_mpi_finalize() noexcept {}
