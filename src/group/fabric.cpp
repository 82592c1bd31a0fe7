#include "group/fabric.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "group/nccl_transport.hpp"
#include "group/relay_transport.hpp"
#include "group/staged_nccl.hpp"

namespace repliq::detail {

Fabric::Fabric(Call& call, SharedMemory arenas, Pools& pools, const Settings& settings,
               const std::vector<std::string>& own_gpus)
    : shared(std::move(arenas)),
      devices{{call.peers().node_of(), shared.device_domain_of}},
      hosts{{call.peers().node_of(), shared.domain_of}},
      network(call.endpoint().meter_in(call.group().traffic())),
      coders(pools, call.group().traffic(), settings.threads),
      push_link(settings.deltas, call.peers().nodes() > 1, coders.threads()),
      chunk_bytes(settings.chunk_bytes),
      bucket_bytes(settings.bucket_bytes),
      rank_(call.rank()) {
  Traffic& traffic = call.group().traffic();
  std::unique_ptr<Transport>& transport = devices.transport;
  for (const auto& [rank, arena] : shared.others) pools.pinned_arenas().add(arena);
  MessageWriter writer;
  writer.put(chunk_bytes).put(bucket_bytes).put(settings.nccl);
  writer.put(static_cast<int>(pools.backend().devices().size()));
  for (const std::string& uuid : own_gpus) writer.put_text(uuid);

  std::vector<std::vector<std::string>> gpus;
  std::string obstacle;
  bool wants_nccl = true;
  for (const Message& profile : call.all_gather(writer.take())) {
    MessageReader reader(profile);
    chunk_bytes = std::min(chunk_bytes, reader.get<std::size_t>());
    bucket_bytes = std::min(bucket_bytes, reader.get<std::size_t>());
    wants_nccl &= reader.get<bool>();
    devices_of_ranks.push_back(reader.get<int>());
    if (reader.done()) obstacle = fmt::format("rank {} has no GPU", gpus.size());
    for (gpus.emplace_back(); !reader.done();) gpus.back().emplace_back(reader.get_text());
  }
  const auto any_rank = [&](auto test) { return std::any_of(gpus.begin(), gpus.end(), test); };
  const bool job_has_gpus = any_rank([](const auto& list) { return !list.empty(); });

  if (job_has_gpus && wants_nccl) {
    if (obstacle.empty()) {
      NcclOutcome nccl = make_nccl_transport(call, {gpus, pools, traffic, bucket_bytes});
      transport = std::move(nccl.transport);
      obstacle = std::move(nccl.obstacle);
    }
    if (!obstacle.empty() && rank_ == 0) {
      call.group().log().warn("staging GPU transfers through the host, as NCCL cannot serve: " +
                              obstacle);
    }
  }
  const bool needs_peer_copies = any_rank([&](const auto& list) {
    return list.size() > (transport ? std::set(list.begin(), list.end()).size() : 1);
  });
  const auto relay = [&](const Tier& tier, bool codes) {
    const bool on_host = &tier == &hosts;
    return make_relay_transport({rank_, tier.topology, pools,
                                 on_host ? pools.backend_of({}) : pools.backend(), network,
                                 codes ? coded_chunk_bytes(false) : chunk_bytes,
                                 codes ? coded_chunk_bytes(true) : chunk_bytes,
                                 job_has_gpus && !on_host, codes ? &coders : nullptr, &push_link});
  };
  if (transport) {
    hosts.transport =
        make_staged_nccl({rank_, hosts.topology, pools, traffic, *transport, bucket_bytes});
  } else {
    transport = relay(devices, false);
    hosts.transport = relay(hosts, false);
  }

  if (transport->prefers_long_extents()) longest_extent = bucket_bytes;
  const auto names_of = [&](const Tier& tier, const Transport& way, bool copies_to_peers) {
    std::vector<std::string> names = way.names();
    if (tier.topology.any_shared()) names.emplace_back("shared memory");
    if (copies_to_peers && &tier == &devices) names.emplace_back("peer copy");
    return names;
  };
  const bool any_has_several = any_rank([](const auto& list) { return list.size() > 1; });
  for (Tier* tier : {&devices, &hosts}) {
    tier->coding_transport = relay(*tier, true);
    tier->transport_names = names_of(*tier, *tier->transport, needs_peer_copies);
    tier->coding_transport_names = names_of(*tier, *tier->coding_transport, any_has_several);
  }
}

}  // namespace repliq::detail
