#pragma once

#include <memory>

#include "group/topology.hpp"
#include "group/transport.hpp"
#include "memory/pools.hpp"

namespace repliq::detail {

struct RelaySetup {
  int rank;
  const Topology& topology;
  Pools& pools;
  /// The backend of the memory that it moves.
  Backend& backend;
  Traffic& traffic;
  /// The meter of the endpoint.
  Meter& network;
  std::size_t chunk_bytes;
  /// Whether that memory is a GPU's on some rank.
  bool passes_gpus;
};

/// Relays chunks down a tree of holders, each passing one on while it receives the next. Host
/// replicas are sent and received in place, and those on a GPU through pinned memory.
std::unique_ptr<Transport> make_relay_transport(const RelaySetup& setup);

}  // namespace repliq::detail
