#pragma once

#include <memory>
#include <string>
#include <vector>

#include "group/transport.hpp"
#include "memory/pools.hpp"

// Defined in nccl/, or in no_nccl.cpp in a build without NCCL.
namespace repliq::detail {

struct NcclTransportSetup {
  /// For each rank, the UUID of each of its devices. Every rank has some.
  const std::vector<std::vector<std::string>>& gpus;
  Pools& pools;
  Traffic& traffic;
  std::size_t bucket_bytes;
};

struct NcclOutcome {
  std::unique_ptr<Transport> transport;
  /// Why there is none. Empty if the job has only one GPU, and so no use for NCCL.
  std::string obstacle;
};

/// Collective. Joins every GPU of the job in one communicator and tries it out. All ranks get a
/// transport, or all the same reason why not.
NcclOutcome make_nccl_transport(Call& call, const NcclTransportSetup& setup);

/// Waits, for three seconds at most, until NCCL has freed the communicators that have been ended.
void wait_for_nccl_teardown() noexcept;

}  // namespace repliq::detail
