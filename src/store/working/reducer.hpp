#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "store/working/party.hpp"

namespace repliq::detail {

/// What the ranks have learnt of each other at the start of a reduction.
struct Terms {
  /// For each device of each rank, what its values are multiplied by.
  std::vector<std::vector<double>> factors;
  /// Whether those make a plain mean.
  bool even_mean;
  /// For each rank, what its reducer said.
  std::vector<Message> introductions;
};

/// One way to carry out a reduction. It takes all its memory when it is made, so that nothing is
/// left to fail on one rank alone.
class Reducer {
 public:
  virtual ~Reducer() = default;
  virtual Message introduce() const { return {}; }
  /// Returns when this rank's working copies have the result.
  virtual void run(Call& call, const Terms& terms) = 0;
};

/// With NCCL, or on the one GPU that a job has.
std::unique_ptr<Reducer> make_gpu_reducer(const Party& party, std::size_t bucket_bytes);
/// In shared memory and through MPI. GPUs go through pinned memory.
std::unique_ptr<Reducer> make_host_reducer(const Party& party);

}  // namespace repliq::detail
