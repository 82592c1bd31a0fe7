#include "model/commit_digests.hpp"

#include <algorithm>

#include "memory/digests.hpp"

namespace repliq::detail {
namespace {

struct Wanted {
  Pack* pack;
  Pack::Value* value;
  const std::byte* bytes;
};

void queue_digests(Pools& pools, std::span<const Wanted> wanted, Queue queue) {
  if (wanted.empty()) return;
  std::vector<ConstBytes> runs;
  for (const Wanted& each : wanted) runs.emplace_back(each.bytes, each.value->bytes);
  const auto hold_packs = [&](const Event& end) {
    for (Pack* last = nullptr; const Wanted& each : wanted) {
      if (std::exchange(last, each.pack) != each.pack) each.pack->hold_until(end);
    }
  };
  std::shared_ptr<PendingDigests> digests;
  try {
    digests = std::make_shared<PendingDigests>(pools, runs, queue);
  } catch (...) {
    hold_packs(record_or_never(pools.backend_of(queue.device), queue));
    throw;
  }
  hold_packs(digests->finished());
  for (std::size_t position = 0; const Wanted& each : wanted) {
    each.value->queued = digests;
    each.value->position = position++;
  }
}

}  // namespace

std::optional<DigestSource> digest_source(const Revision& revision, const Array& origin) {
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(origin.data()) % vector_bytes == 0;
  if (revision.bytes == 0 || !origin.contiguous() || !is_aligned) return std::nullopt;
  return DigestSource{&revision, bytes_of(origin)};
}

void record_digests(Pools& pools, std::span<const DigestSource> sources, Queue queue) {
  std::vector<Wanted> wanted;
  for (const auto& [revision, bytes] : sources) {
    Pack& pack = *revision->pack;
    const auto value =
        std::ranges::lower_bound(pack.values, revision->offset, {}, &Pack::Value::offset);
    wanted.push_back({&pack, &*value, bytes});
  }
  queue_digests(pools, wanted, queue);
}

void record_digests(Pools& pools, const Packs& packs, Queue queue) {
  std::vector<Wanted> wanted;
  for (const auto& pack : packs) {
    const bool needs_pin = pack->on_host && !queue.device.is_host();
    for (Pack::Value& value : pack->values) {
      if (value.digest || value.queued) continue;
      const Bytes bytes(pack->replicas[pack->home].data() + value.offset, value.bytes);
      wanted.push_back({pack.get(), &value, (needs_pin ? pools.pin(bytes) : bytes).data()});
    }
  }
  queue_digests(pools, wanted, queue);
}

}  // namespace repliq::detail
