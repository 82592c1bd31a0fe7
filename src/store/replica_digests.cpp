#include "store/replica_digests.hpp"

#include "memory/digests.hpp"

namespace repliq::detail {

Digests digest_replicas(Call& call, Runtime& runtime,
                        const std::vector<const Revision*>& revisions) {
  Backend& backend = runtime.backend();
  Digests digests(runtime.replica_count(), Digests::value_type(revisions.size()));
  for (std::size_t replica = 0; replica < digests.size(); ++replica) {
    const Queue queue = backend.queue(backend.devices()[replica], Lane::download);
    for (std::size_t next = 0; next < revisions.size(); call.keep_alive()) {
      std::vector<std::size_t> members;
      std::vector<ConstBytes> batch;
      std::size_t bytes = 0;
      for (; next < revisions.size() && bytes < gib; ++next) {
        const Revision& revision = *revisions[next];
        const Pack::Replica& copy = revision.pack->replicas[replica];
        if (!copy.filled) continue;
        backend.order_after(queue, copy.ready);
        members.push_back(next);
        bytes += batch.emplace_back(copy.data() + revision.offset, revision.bytes).size();
      }
      const std::vector<std::uint64_t> found = PendingDigests(*runtime.pools, batch, queue).get();
      for (std::size_t i = 0; i < members.size(); ++i) digests[replica][members[i]] = found[i];
    }
  }
  return digests;
}

void record_digests(Pools& pools, const Packs& packs, Queue queue) {
  std::vector<Pack*> lacking;
  std::vector<ConstBytes> runs;
  for (const auto& pack : packs) {
    if (pack->digest_at_commit) continue;
    lacking.push_back(pack.get());
    runs.emplace_back(pack->replicas[pack->home].data(), pack->bytes);
  }
  if (runs.empty()) return;
  std::shared_ptr<PendingDigests> digests;
  try {
    digests = std::make_shared<PendingDigests>(pools, runs, queue);
  } catch (...) {
    for (Pack* pack : lacking) pack->hold_until(record_or_never(pools.backend(), queue));
    throw;
  }
  for (std::size_t i = 0; i < lacking.size(); ++i) {
    lacking[i]->hold_until(digests->finished());
    lacking[i]->digest_at_commit = [digests, i] { return digests->get()[i]; };
  }
}

}  // namespace repliq::detail
