#include "replication/rejoin.hpp"

#include <algorithm>
#include <map>

#include "replication/residency.hpp"

namespace repliq::detail {
namespace {

/// How well a rank could answer for a pack, from worst to best.
enum Fitness : char { lacks_it, knows_it_is_lost, has_a_loan, has_a_copy, has_its_digests };

Fitness fitness(const Pack& pack) {
  const std::optional<std::size_t> replica = pack.filled_replica(pack.pushed_replica());
  if (!replica) return pack.is_lost ? knows_it_is_lost : lacks_it;
  if (pack.replicas[*replica].loan) return has_a_loan;
  return !pack.knows_values || pack.values.empty() ? has_a_copy : has_its_digests;
}

/// One version that might be carried over, with the best holder of each of its packs.
struct Candidate {
  Update update;
  std::vector<std::pair<int, Fitness>> holders{};

  bool is_whole() const {
    return std::ranges::count(holders, lacks_it, &std::pair<int, Fitness>::second) == 0;
  }
};

/// Collective. The versions that any rank offers, newest first, each with one of those ranks.
std::map<std::uint64_t, int, std::greater<>> gather_offers(Call& call, const Succession& own) {
  std::vector<std::uint64_t> numbers;
  for (const VersionRef& version : own.offers) numbers.push_back(version->number());
  std::map<std::uint64_t, int, std::greater<>> offers;
  for (int rank = 0;
       const Message& other : call.all_gather(MessageWriter().put_list(numbers).take())) {
    for (const auto number : MessageReader(other).get_list<std::uint64_t>())
      offers.try_emplace(number, rank);
    ++rank;
  }
  return offers;
}

/// Collective.
Candidate examine(Call& call, const History& history, const Succession& succession,
                  std::uint64_t number, int source) {
  Candidate candidate;
  Update& update = candidate.update;
  Message manifest;
  call.attempt([&] {
    if (call.rank() != source) return;
    const VersionRef& version = *std::ranges::find(succession.offers, number, &Version::number);
    update = history.list_changes({version->successor(succession.number)}, 0);
    for (const auto& pack : update.packs) pack->owner = source;  // Its old rank may be no more.
    manifest = write_manifest(update);
  });
  call.agree();
  manifest = call.broadcast(std::move(manifest), source);
  call.attempt([&] {
    if (!update.version) update = history.read_manifest(manifest, *succession.head->emptied());
  });
  call.agree();

  Message own;
  for (const auto& pack : update.packs) own.push_back(fitness(*pack));
  const std::vector<Message> all = call.all_gather(own);
  for (std::size_t index = 0; index < own.size(); ++index) {
    const auto best =
        std::ranges::max_element(all, {}, [&](const Message& one) { return one.at(index); });
    candidate.holders.emplace_back(best - all.begin(), static_cast<Fitness>(best->at(index)));
  }
  return candidate;
}

std::set<int> assign_owners(const Candidate& candidate) {
  std::set<int> owners;
  for (std::size_t index = 0; const auto& pack : candidate.update.packs) {
    const auto [owner, best] = candidate.holders[index++];
    owners.insert(pack->owner = owner);
    pack->is_lost = best <= knows_it_is_lost;
    pack->has_lost_digests = best < has_its_digests;
    if (const auto replica = pack->filled_replica(pack->pushed_replica()))
      pack->home = static_cast<int>(*replica);
  }
  return owners;
}

}  // namespace

Inheritance inherit(const Replicator& replicator, Call& call, const History& history,
                    const Succession& succession) {
  const auto offers = gather_offers(call, succession);
  const std::uint64_t newest = offers.begin()->first;
  std::uint64_t chosen = newest;
  Candidate candidate = examine(call, history, succession, newest, offers.begin()->second);
  for (const auto& [number, source] : offers) {
    // An empty store is no fallback, as it would take the place of followers' and checkpoints'.
    if (candidate.is_whole() || number == newest || number == 0) continue;
    Candidate older = examine(call, history, succession, number, source);
    if (!older.is_whole() || older.update.packs.empty()) continue;
    candidate = std::move(older);
    chosen = number;
  }
  succession.on_choice(newest, chosen, candidate.is_whole());
  const Update& update = candidate.update;
  Inheritance inherited{update.version, assign_owners(candidate)};
  call.agree();

  for (const auto& pack : update.packs) {
    // A lazy store's reader has counted what it knew of already.
    if (!pack->filled_replica() && (succession.offers.empty() || !succession.is_lazy))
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
