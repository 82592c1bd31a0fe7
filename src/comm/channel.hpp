#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <mpi.h>

namespace repliq::detail {

enum class Tag { notice, control, payload, result, letter, parcel, vigil };

/// An MPI operation in flight. Its buffer must outlive it, and it cannot be cancelled.
class Request {
 public:
  bool test();
  MPI_Request* out() noexcept { return &handle_; }

 private:
  MPI_Request handle_ = MPI_REQUEST_NULL;
};

/// A private duplicate of a communicator, and what every rank knows of the others.
class Channel {
 public:
  /// Collective, and without a deadline, like MPI's own start-up.
  explicit Channel(MPI_Comm parent);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() = default;

  /// For when every rank is closing and nothing is in flight. Without it, MPI is not finalized.
  void close() noexcept;

  MPI_Comm handle() const noexcept { return handle_; }
  int rank() const noexcept { return rank_; }
  int ranks() const noexcept { return static_cast<int>(node_of_.size()); }
  /// Nodes are numbered in the order of their lowest ranks.
  const std::vector<int>& node_of() const noexcept { return node_of_; }
  int node() const noexcept { return node_of_[rank_]; }
  int nodes() const noexcept { return static_cast<int>(host_names_.size()); }
  const std::vector<int>& node_ranks() const noexcept { return node_ranks_; }
  int local_rank() const noexcept { return local_rank_; }
  const std::string& host_name(int rank) const { return host_names_[node_of_[rank]]; }
  /// Random, and the same on every rank.
  std::uint64_t id() const noexcept { return id_; }

  Request send(std::span<const std::byte> bytes, int to, Tag tag) const;
  Request receive(std::span<std::byte> bytes, int from, Tag tag) const;

 private:
  void learn_nodes();

  MPI_Comm handle_ = MPI_COMM_NULL;
  int rank_ = 0;
  int local_rank_ = 0;
  std::uint64_t id_ = 0;
  std::vector<int> node_of_;
  std::vector<int> node_ranks_;
  std::vector<std::string> host_names_;
};

}  // namespace repliq::detail
