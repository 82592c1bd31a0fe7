#include "model/commit_digests.hpp"

#include <algorithm>

#include "memory/digests.hpp"

namespace repliq::detail {

void record_digests(Pools& pools, const Packs& packs, Queue queue) {
  std::vector<Pack*> lacking;
  std::vector<ConstBytes> runs;
  for (const auto& pack : packs) {
    const auto has_digest = [](const Pack::Value& value) { return value.digest.has_value(); };
    if (pack->queued_digest || std::ranges::all_of(pack->values, has_digest)) continue;
    lacking.push_back(pack.get());
    for (const Pack::Value& value : pack->values)
      runs.emplace_back(pack->replicas[pack->home].data() + value.offset, value.bytes);
  }
  if (runs.empty()) return;
  std::shared_ptr<PendingDigests> digests;
  try {
    digests = std::make_shared<PendingDigests>(pools, runs, queue);
  } catch (...) {
    for (Pack* pack : lacking) pack->hold_until(record_or_never(pools.backend(), queue));
    throw;
  }
  for (std::size_t first = 0; Pack * pack : lacking) {
    pack->hold_until(digests->finished());
    pack->queued_digest = [digests, first](std::size_t i) { return digests->get()[first + i]; };
    first += pack->values.size();
  }
}

}  // namespace repliq::detail
