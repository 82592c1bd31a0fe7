#pragma once

#include <memory>

#include "codec/coders.hpp"
#include "codec/link_choice.hpp"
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
  /// The meter of the endpoint.
  Meter& network;
  std::size_t chunk_bytes;
  /// For an extent that has a base.
  std::size_t step_chunk_bytes;
  /// Whether that memory is a GPU's on some rank.
  bool passes_gpus;
  /// With these two, a root codes the chunks that the link is worth it for.
  Coders* coders = nullptr;
  LinkChoice* link = nullptr;
};

/// Relays chunks down a tree of holders, each passing one on while it receives the next. Host
/// replicas are sent and received in place, and those on a GPU through pinned memory. A coded
/// chunk is passed on as it came, while it is decoded.
std::unique_ptr<Transport> make_relay_transport(const RelaySetup& setup);

}  // namespace repliq::detail
