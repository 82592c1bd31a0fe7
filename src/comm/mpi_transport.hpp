#pragma once

#include <memory>

#include "comm/topology.hpp"
#include "comm/transport.hpp"
#include "memory/pools.hpp"

namespace repliq::detail {

struct MpiTransportSetup {
  int rank;
  const Topology& topology;
  Pools& pools;
  /// That of the memory which it moves.
  Backend& backend;
  Traffic& traffic;
  std::size_t chunk_bytes;
  bool job_has_gpus;
};

/// Relays chunks down a tree of holders, each passing one on while it receives the next. Host
/// replicas are sent and received in place, and those on a GPU through pinned memory.
std::unique_ptr<Transport> make_mpi_transport(const MpiTransportSetup& setup);

}  // namespace repliq::detail
