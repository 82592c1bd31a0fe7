#include "store/lazy/residency.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "store/delivery.hpp"
#include "store/lazy/courier.hpp"

namespace repliq::detail {
namespace {

using namespace std::chrono_literals;

bool is_everywhere_here(const Pack& pack) {
  return pack.bytes == 0 || std::ranges::all_of(pack.replicas, [](const Pack::Replica& replica) {
           return replica.filled.load();
         });
}

/// Collective. Those that some device of the job lacks, in one order on every rank.
Packs stale_anywhere(Call& call, const Revisions& revisions) {
  std::map<std::uint64_t, Pack*> packs;
  for (const Revision* revision : revisions) packs[revision->pack->id] = revision->pack;
  Message bits(ceil_div(packs.size(), 8), '\0');
  std::size_t at = 0;
  for (const auto& [id, pack] : packs) {
    bits[at / 8] = static_cast<char>(bits[at / 8] | (is_everywhere_here(*pack) ? 0 : 1) << at % 8);
    ++at;
  }
  for (const Message& other : call.all_gather(bits)) {
    std::ranges::transform(bits, other, bits.begin(), std::bit_or<char>());
  }
  Packs stale;
  at = 0;
  for (const auto& [id, pack] : packs) {
    if ((bits[at / 8] >> at % 8 & 1) != 0) stale.push_back(pack->shared_from_this());
    ++at;
  }
  sort_as_allocated(stale);
  return stale;
}

/// Collective. The broadcast fills stand-ins, since other threads may be using the real packs.
void broadcast_packs(Runtime& runtime, Call& call, const Packs& packs, int owner) {
  MessageWriter plan;
  if (call.rank() == owner) {
    plan.put_list(group_into_extents(packs, runtime.longest_extent()));
    for (const auto& pack : packs) plan.put(pack->home);
  }
  const Message message = call.broadcast(plan.take(), owner);
  MessageReader reader(message);
  Shipment shipment{nullptr, {}, reader.get_list<std::size_t>()};
  for (const auto& pack : packs) {
    Pack& twin = *shipment.packs.emplace_back(pack->stand_in(reader.get<int>()));
    if (call.rank() != owner) continue;
    const Pack::Replica& source = pack->replicas[pack->home];
    twin.replicas[twin.home].loan = {pack, source.data()};
    twin.replicas[twin.home].finish_writing(source.ready);
  }
  Delivery(runtime, call, shipment, owner, {}).run();
  for (std::size_t i = 0; i < packs.size(); ++i) {
    if (packs[i]->filled_replica(0) == nullptr)
      runtime.traffic.unfetched_bytes -= static_cast<std::int64_t>(packs[i]->bytes);
    for (std::size_t replica = 0; replica < packs[i]->replicas.size(); ++replica) {
      packs[i]->offer(replica, shipment.packs[i]->replicas[replica]);
    }
  }
}

}  // namespace

Revisions revisions_of(const Version& version, std::span<const std::string> names) {
  Revisions revisions;
  revisions.reserve(names.size());
  for (const std::string& name : names) revisions.push_back(&version.at(name));
  return revisions;
}

std::shared_ptr<FetchOrder> order_replicas(Runtime& runtime, const VersionRef& version,
                                           const Revisions& revisions,
                                           const std::vector<std::size_t>& replicas, bool urgent) {
  Packs absent;
  for (const Revision* revision : revisions) {
    Pack& pack = *revision->pack;
    if (pack.filled_replica(replicas.front()) == nullptr) {
      absent.push_back(pack.shared_from_this());
    } else {
      for (const std::size_t replica : replicas) pack.copy_to(replica);
    }
  }
  if (absent.empty()) return nullptr;
  auto order = std::make_shared<FetchOrder>(version, std::move(absent), replicas, urgent);
  runtime.courier->submit(order);
  return order;
}

void wait_for_order(Runtime& runtime, const std::shared_ptr<FetchOrder>& order) {
  if (!order) return;
  const TraceScope traced(runtime.job.trace(), Trace::Kind::wait, "a fetch");
  while (!runtime.courier->wait_for(*order, 20ms)) runtime.job.stop_if_interrupted("a fetch");
}

void wait_for_order(Runtime& runtime, const std::shared_ptr<FetchOrder>& order, Call& call) {
  // The fetch has a deadline of its own, whose message names the array.
  while (order && !runtime.courier->wait_for(*order, 5ms)) call.keep_alive();
}

SyncReport make_resident_everywhere(Runtime& runtime, Call& call, const VersionRef& version,
                                    std::span<const std::string> names) {
  Revisions revisions;
  call.attempt([&] { revisions = revisions_of(*version, names); });
  call.agree();
  const Packs stale = stale_anywhere(call, revisions);
  SyncReport report{version->number(), stale.size(), 0, {}};
  for (const auto& pack : stale) report.bytes += pack->bytes;

  if (runtime.transport->gpu_links() != nullptr) {
    std::map<int, Packs> by_owner;
    for (const auto& pack : stale) by_owner[pack->owner()].push_back(pack);
    for (const auto& [owner, packs] : by_owner) broadcast_packs(runtime, call, packs, owner);
  }
  call.attempt([&] {
    std::vector<std::size_t> replicas(runtime.replica_count());
    std::iota(replicas.begin(), replicas.end(), 0);
    wait_for_order(runtime, order_replicas(runtime, version, revisions, replicas, false), call);
  });
  call.agree();
  if (report.bytes > 0) report.transports = runtime.transport_names;
  return report;
}

}  // namespace repliq::detail
