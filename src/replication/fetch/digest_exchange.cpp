#include "replication/fetch/digest_exchange.hpp"

#include "model/commit_digests.hpp"

namespace repliq::detail {

void DigestExchange::ask(ServiceContext& service, const Packs& packs) {
  std::map<int, schema::DigestQueryT> queries;
  for (const auto& pack : packs) {
    // An owner that took the pack over from another may have none.
    if (pack->owner == service.terms.self) pack->knows_values = true;
    if (!pack->knows_values && asked_.emplace(pack->id, pack).second)
      queries[pack->owner].packs.push_back(pack->id);
  }
  for (const auto& [owner, query] : queries) service.send(owner, query);
}

bool DigestExchange::hear(int from, const MessageBody& body) {
  if (const auto* query = body.AsDigestQuery()) {
    owed_[from].insert(owed_[from].end(), query->packs.begin(), query->packs.end());
    return true;
  }
  const auto* digests = body.AsDigests();
  if (digests == nullptr) return false;
  for (const schema::DigestRecord& record : digests->records) {
    if (const auto pack = asked_.at(record.pack()).lock()) add_value(*pack, record);
  }
  for (const std::uint64_t id : digests->packs) {
    if (const auto pack = asked_.at(id).lock()) pack->knows_values = true;
    asked_.erase(id);
  }
  return true;
}

bool DigestExchange::answer(ServiceContext& service) {
  bool has_answered = false;
  for (auto& [rank, ids] : owed_) {
    schema::DigestsT digests;
    std::erase_if(ids, [&](std::uint64_t id) {
      const std::shared_ptr<Pack> pack = service.find_pack(id);
      if (pack && pack->knows_values && !has_digests(*pack)) return false;
      if (pack) list_digests(*pack, digests.records);
      digests.packs.push_back(id);
      return true;
    });
    has_answered |= !digests.packs.empty();
    if (!digests.packs.empty()) service.send(rank, std::move(digests));
  }
  return has_answered;
}

}  // namespace repliq::detail
