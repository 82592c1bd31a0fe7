#include "model/commit_digests.hpp"

#include "memory/digests.hpp"

namespace repliq::detail {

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
