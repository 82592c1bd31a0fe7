#include "replication/residency.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "replication/push/push.hpp"
#include "replication/service.hpp"

namespace repliq::detail {
namespace {

using namespace std::chrono_literals;

bool is_everywhere_here(const Pack& pack) {
  return pack.bytes == 0 ||
         std::ranges::all_of(std::span(pack.replicas).first(pack.device_replicas()),
                             [](const Pack::Replica& replica) { return replica.filled.load(); });
}

/// Collective. Those that some device of the job lacks, in one order on every rank.
Packs stale_anywhere(Call& call, const Revisions& revisions) {
  std::map<std::uint64_t, Pack*> packs;
  for (const Revision* revision : stored_values(revisions))
    packs[revision->pack->id] = revision->pack;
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
void broadcast_packs(LocalState& local, Call& call, const Packs& packs, int owner) {
  MessageWriter writer;
  if (call.rank() == owner) {
    writer.put_list(group_into_extents(packs, call.fabric().longest_extent));
    for (const auto& pack : packs)
      writer.put(pack->home % static_cast<int>(pack->device_replicas()));
  }
  const Message message = call.broadcast(writer.take(), owner);
  MessageReader reader(message);
  Update update{nullptr, {}, reader.get_list<std::size_t>()};
  for (const auto& pack : packs) {
    Pack& twin = *update.packs.emplace_back(pack->stand_in(reader.get<int>()));
    if (call.rank() != owner) continue;
    // An owner that has taken over from another may have it only in host memory.
    call.attempt([&] { pack->copy_to(twin.home); });
    const Pack::Replica& source = pack->replicas[twin.home];
    twin.replicas[twin.home].loan = {pack, source.data()};
    twin.replicas[twin.home].finish_writing(source.ready);
  }
  Push(local, call, update, {owner}).run();
  for (std::size_t i = 0; i < packs.size(); ++i) {
    if (!packs[i]->filled_replica())
      local.traffic().unfetched_bytes -= static_cast<std::int64_t>(packs[i]->bytes);
    for (std::size_t replica = 0; replica < packs[i]->device_replicas(); ++replica) {
      packs[i]->offer(replica, update.packs[i]->replicas[replica]);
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

std::shared_ptr<FetchOrder> order_replicas(const Replicator& replicator, const VersionRef& version,
                                           const Revisions& revisions,
                                           const std::vector<std::size_t>& replicas, bool urgent) {
  Packs absent;
  for (const Revision* revision : stored_values(revisions)) {
    Pack& pack = *revision->pack;
    if (!pack.filled_replica()) {
      if (pack.is_lost) {
        fail(ErrorCode::not_found, "array {} of store {} was lost with the only rank that had it",
             quote(pack.array_name), quote(*version->store_name));
      }
      if (absent.empty() || absent.back().get() != &pack) absent.push_back(pack.shared_from_this());
    } else {
      for (const std::size_t replica : replicas) pack.copy_to(replica);
    }
  }
  if (absent.empty()) return nullptr;
  auto order = std::make_shared<FetchOrder>(version, std::move(absent), replicas, urgent);
  replicator.service->submit(order);
  return order;
}

std::shared_ptr<FetchOrder> order_absent(const Replicator& replicator, const VersionRef& version) {
  Revisions absent = stored_values(version->arrays.set_after(0));
  std::erase_if(absent,
                [](const Revision* array) { return array->pack->filled_replica().has_value(); });
  return order_replicas(replicator, version, absent, {replicator.local->host_replica()}, false);
}

void wait_for_order(const Replicator& replicator, const std::shared_ptr<FetchOrder>& order) {
  if (!order) return;
  const TraceScope traced(replicator.group->trace(), Trace::Kind::wait, "a fetch");
  while (!replicator.service->wait_for(*order, 20ms))
    replicator.group->stop_if_interrupted("a fetch");
}

void wait_for_order(const Replicator& replicator, const std::shared_ptr<FetchOrder>& order,
                    Call& call) {
  // The fetch has a deadline of its own, whose message names the array.
  while (order && !replicator.service->wait_for(*order, 5ms)) call.keep_alive();
}

SyncReport make_resident_everywhere(const Replicator& replicator, Call& call,
                                    const VersionRef& version, const Revisions& revisions) {
  call.agree();
  const Packs stale = stale_anywhere(call, revisions);
  std::set<const Pack*> moving;
  for (const auto& pack : stale) moving.insert(pack.get());
  std::map<ValueId, std::size_t> sizes;
  for (const Revision* revision : revisions) {
    std::size_t bytes = 0;
    for_each_stored(*revision, [&](const Revision& stored) {
      bytes += moving.contains(stored.pack) ? stored.bytes : 0;
    });
    if (bytes > 0) sizes[id_of(*revision)] = bytes;
  }
  SyncReport report{version->number(), sizes.size(), 0, {}};
  for (const auto& [value, bytes] : sizes) report.bytes += bytes;

  if (call.fabric().devices.transport->gpu_links() != nullptr && !replicator.follows) {
    std::map<int, Packs> by_owner;
    for (const auto& pack : stale) {
      if (!pack->on_host) by_owner[pack->owner].push_back(pack);
    }
    for (const auto& [owner, packs] : by_owner)
      broadcast_packs(*replicator.local, call, packs, owner);
  }
  call.attempt([&] {
    std::vector<std::size_t> replicas(replicator.local->replica_count());
    std::iota(replicas.begin(), replicas.end(), 0);
    wait_for_order(replicator, order_replicas(replicator, version, revisions, replicas, false),
                   call);
  });
  call.agree();
  if (report.bytes > 0) report.transports = call.fabric().devices.transport_names;
  return report;
}

}  // namespace repliq::detail
