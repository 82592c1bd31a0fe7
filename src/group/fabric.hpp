#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "codec/coders.hpp"
#include "codec/link_choice.hpp"
#include "group/arena_exchange.hpp"
#include "group/topology.hpp"
#include "group/transport.hpp"
#include "group/transport_choice.hpp"
#include "memory/pools.hpp"

namespace repliq::detail {

/// How the replicas in one kind of memory get from rank to rank.
struct Tier {
  const Topology topology;
  /// Null once the group has disconnected.
  std::unique_ptr<Transport> transport{};
  /// Every way in which a push's bytes travel.
  std::vector<std::string> transport_names{};
  /// The same two for a push that is coded, which goes through the endpoint.
  std::unique_ptr<Transport> coding_transport{};
  std::vector<std::string> coding_transport_names{};
};

/// How payload travels between the ranks of a group. They settle it once, as the group is made.
struct Fabric {
  /// Collective. `own_gpus` has the UUID of each device's GPU, and is empty on the host.
  Fabric(Call& call, SharedMemory arenas, Pools& pools, const Settings& settings,
         const std::vector<std::string>& own_gpus);

  /// The arena of a rank that shares memory with this one, or this rank's own.
  SharedArena& arena_of(int owner) const {
    return owner == rank_ ? *shared.own : *shared.others.at(owner);
  }
  /// The rank whose arena, among those, has `address`.
  std::optional<int> owner_of_arena(const std::byte* address) const {
    if (shared.own && shared.own->contains(address)) return rank_;
    for (const auto& [rank, arena] : shared.others) {
      if (arena->contains(address)) return rank;
    }
    return std::nullopt;
  }

  /// The one that a push of a pack takes.
  const Tier& tier(bool on_host) const noexcept { return on_host ? hosts : devices; }
  /// The size of a coded chunk. One with a base is longer, so that the messages about it stay small
  /// beside its code.
  std::size_t coded_chunk_bytes(bool has_base) const noexcept {
    // A smaller chunk than the default is a wish for less memory, and a GPU needs room for two.
    const std::size_t wanted = chunk_bytes < mib ? chunk_bytes : has_base ? 4 * mib : mib;
    return std::max(std::min(wanted, bucket_bytes / 2) & -block_alignment, block_alignment);
  }

  const SharedMemory shared;
  /// In a job without GPUs, these two are alike.
  Tier devices;
  Tier hosts;
  /// Counts what goes through the endpoint.
  Meter& network;
  std::vector<int> devices_of_ranks;
  Coders coders;
  /// For the pushes that start on this rank.
  LinkChoice push_link;
  TransportChoice push_transport;

  // Both ends must cut payload alike, so these are the smallest of all ranks' settings.
  std::size_t chunk_bytes;
  std::size_t bucket_bytes;
  /// How many bytes of neighbouring packs may travel as one extent.
  std::size_t longest_extent = 0;

 private:
  int rank_;
};

}  // namespace repliq::detail
