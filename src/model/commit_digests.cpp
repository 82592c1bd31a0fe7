#include "model/commit_digests.hpp"

#include <algorithm>

#include "memory/digests.hpp"

namespace repliq::detail {
namespace {

struct DueDigest {
  Pack* pack;
  Pack::Value* value;
  const std::byte* bytes;
};

void queue_digests(Pools& pools, std::span<const DueDigest> wanted, Queue queue) {
  if (wanted.empty()) return;
  std::vector<ConstBytes> runs;
  for (const DueDigest& each : wanted) runs.emplace_back(each.bytes, each.value->bytes);
  const auto hold_packs = [&](const Event& end) {
    for (Pack* last = nullptr; const DueDigest& each : wanted) {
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
  for (std::size_t position = 0; const DueDigest& each : wanted) {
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
  std::vector<DueDigest> wanted;
  for (const auto& [revision, bytes] : sources) {
    Pack& pack = *revision->pack;
    const auto value =
        std::ranges::lower_bound(pack.values, revision->offset, {}, &Pack::Value::offset);
    wanted.push_back({&pack, &*value, bytes});
  }
  queue_digests(pools, wanted, queue);
}

void record_digests(Pools& pools, const Packs& packs, Queue queue) {
  std::vector<DueDigest> wanted;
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

bool has_digests(const Pack& pack) {
  return pack.knows_values && std::ranges::all_of(pack.values, [](const Pack::Value& value) {
           return !value.queued || done(value.queued->finished());
         });
}

void list_digests(const Pack& pack, std::vector<schema::DigestRecord>& records) {
  if (!pack.knows_values) return;
  for (const Pack::Value& value : pack.values) {
    if (const auto digest = value.final_digest())
      records.emplace_back(pack.id, value.offset, value.bytes, *digest);
  }
}

void add_value(Pack& pack, const schema::DigestRecord& record) {
  const std::size_t start =
      pack.values.empty() ? 0 : pack.values.back().offset + pack.values.back().bytes;
  if (record.offset() < start || record.offset() >= pack.bytes || record.bytes() == 0 ||
      record.bytes() > pack.bytes - record.offset())
    fail(ErrorCode::transport, "a digest is of bytes outside its pack");
  pack.values.push_back({record.offset(), record.bytes(), record.digest()});
}

bool matches_digests(Pools& pools, const Pack& pack, const std::byte* copy, Queue queue) {
  if (!pack.knows_values || pack.values.empty()) return true;
  std::vector<ConstBytes> runs;
  for (const Pack::Value& value : pack.values) runs.emplace_back(copy + value.offset, value.bytes);
  return std::ranges::equal(PendingDigests(pools, runs, queue).get(), pack.values, {}, {},
                            &Pack::Value::digest);
}

}  // namespace repliq::detail
