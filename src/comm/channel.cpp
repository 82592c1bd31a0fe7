#include "comm/channel.hpp"

#include <array>

#include "comm/mpi_library.hpp"
#include "core/fail.hpp"
#include "core/random.hpp"

namespace repliq::detail {

bool Request::test() {
  if (handle_ == MPI_REQUEST_NULL) return true;
  int finished = 0;
  check_mpi(MPI_Test(&handle_, &finished, MPI_STATUS_IGNORE), "an MPI transfer");
  return finished != 0;
}

Channel::Channel(MPI_Comm parent) {
  if (parent == MPI_COMM_NULL) reject("cannot make a context on MPI_COMM_NULL");
  begin_using_mpi();
  check_mpi(MPI_Comm_dup(parent, &handle_), "MPI_Comm_dup");
  MPI_Comm_set_errhandler(handle_, MPI_ERRORS_RETURN);
  MPI_Comm_rank(handle_, &rank_);

  id_ = unique_number();
  check_mpi(MPI_Bcast(&id_, 1, MPI_UINT64_T, 0, handle_), "MPI_Bcast");
  learn_nodes();
}

void Channel::learn_nodes() {
  struct Place {
    int lowest_rank_of_node;
    std::array<char, MPI_MAX_PROCESSOR_NAME> host_name;
  };
  Place here{rank_, {}};
  int length = 0;
  MPI_Get_processor_name(here.host_name.data(), &length);

  MPI_Comm node = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(handle_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &node),
            "MPI_Comm_split_type");
  MPI_Comm_rank(node, &local_rank_);
  check_mpi(MPI_Bcast(&here.lowest_rank_of_node, 1, MPI_INT, 0, node), "MPI_Bcast");
  MPI_Comm_free(&node);

  int count = 0;
  MPI_Comm_size(handle_, &count);
  std::vector<Place> places(count);
  check_mpi(
      MPI_Allgather(&here, sizeof here, MPI_BYTE, places.data(), sizeof here, MPI_BYTE, handle_),
      "MPI_Allgather");
  for (int rank = 0; rank < count; ++rank) {
    const int lowest = places[rank].lowest_rank_of_node;
    if (lowest == rank) host_names_.emplace_back(places[rank].host_name.data());
    node_of_.push_back(lowest == rank ? nodes() - 1 : node_of_[lowest]);
    if (lowest == here.lowest_rank_of_node) node_ranks_.push_back(rank);
  }
}

void Channel::close() noexcept {
  if (!mpi_is_finalized()) MPI_Comm_free(&handle_);
  end_using_mpi_cleanly();
}

Request Channel::send(std::span<const std::byte> bytes, int to, Tag tag) const {
  Request request;
  check_mpi(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, to,
                      static_cast<int>(tag), handle_, request.out()),
            "MPI_Isend");
  return request;
}

Request Channel::receive(std::span<std::byte> bytes, int from, Tag tag) const {
  Request request;
  check_mpi(MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, from,
                      static_cast<int>(tag), handle_, request.out()),
            "MPI_Irecv");
  return request;
}

}  // namespace repliq::detail
