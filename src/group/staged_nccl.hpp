#pragma once

#include <memory>

#include "group/topology.hpp"
#include "group/transport.hpp"
#include "memory/pools.hpp"

namespace repliq::detail {

struct StagedNcclSetup {
  int rank;
  /// That of the ranks' host memory.
  const Topology& topology;
  Pools& pools;
  Traffic& traffic;
  /// The transport between the GPUs, which must outlive this one.
  Transport& nccl;
  std::size_t bucket_bytes;
};

/// Carries host replicas between nodes by NCCL, through less than one bucket of each GPU. The
/// root's GPU reads them in, and the GPUs of each other node write out a share each. On the way the
/// bytes can come from lent arrays, and go into them.
std::unique_ptr<Transport> make_staged_nccl(const StagedNcclSetup& setup);

}  // namespace repliq::detail
