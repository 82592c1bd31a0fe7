#include "replication/rejoin.hpp"

#include <algorithm>

#include "replication/residency.hpp"

namespace repliq::detail {
namespace {

/// How well a rank could answer for a pack, from worst to best.
enum Fitness : char { lacks_it, has_a_loan, has_a_copy, has_its_digests };

Fitness fitness(const Pack& pack) {
  const std::optional<std::size_t> replica = pack.filled_replica(pack.pushed_replica());
  if (!replica) return lacks_it;
  if (pack.replicas[*replica].loan) return has_a_loan;
  return !pack.knows_values || pack.values.empty() ? has_a_copy : has_its_digests;
}

/// Collective.
std::set<int> choose_owners(Call& call, const Update& update) {
  Message own;
  for (const auto& pack : update.packs) own.push_back(fitness(*pack));
  const std::vector<Message> all = call.all_gather(own);
  std::set<int> owners;
  call.attempt([&] {
    for (std::size_t index = 0; const auto& pack : update.packs) {
      const auto best =
          std::ranges::max_element(all, {}, [&](const Message& one) { return one.at(index); });
      if (best->at(index++) == lacks_it) {
        fail(ErrorCode::not_found, "array {} of store {} is lost: no rank of the group has it",
             quote(pack->array_name), quote(*update.version->store_name));
      }
      pack->owner = static_cast<int>(best - all.begin());
      owners.insert(pack->owner);
      if (const auto replica = pack->filled_replica(pack->pushed_replica()))
        pack->home = static_cast<int>(*replica);
    }
  });
  call.agree();
  return owners;
}

}  // namespace

Inheritance inherit(const Replicator& replicator, Call& call, const History& history,
                    const Version& head, const Succession& succession) {
  const int writer = succession.writer;
  const std::uint64_t newest = succession.newest;
  Update update;
  Message manifest;
  call.attempt([&] {
    if (call.rank() != writer) return;
    if (head.number() < newest) {
      reject("rank {} cannot be the writer of store {}: it has version {}, and another rank has {}",
             writer, quote(*head.store_name), head.number(), newest);
    }
    update = history.list_changes({head.successor(newest + 1)}, 0);
    for (const auto& pack : update.packs) pack->owner = writer;  // Its old rank may be no more.
    manifest = write_manifest(update);
  });
  call.agree();
  manifest = call.broadcast(std::move(manifest), writer);
  call.attempt([&] {
    if (!update.version) update = history.read_manifest(manifest, *head.emptied());
  });
  call.agree();
  Inheritance inherited{update.version, choose_owners(call, update)};
  for (const auto& pack : update.packs) {
    // A lazy store's reader has counted what it knew of already.
    if (!pack->filled_replica() && (head.number() == 0 || !succession.is_lazy))
      replicator.local->traffic().unfetched_bytes += static_cast<std::int64_t>(pack->bytes);
  }
  if (succession.is_lazy) return inherited;
  Revisions for_devices = update.version->arrays.set_after(0);
  std::erase_if(for_devices, [](const Revision* array) { return array->pack->on_host; });
  make_resident_everywhere(replicator, call, update.version, for_devices);
  call.attempt([&] { wait_for_order(replicator, order_absent(replicator, update.version), call); });
  call.agree();
  for (const auto& pack : update.packs) pack->replicated = true;
  return inherited;
}

}  // namespace repliq::detail
