#include "store/verify.hpp"

#include <span>

#include "core/array_access.hpp"
#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

using Revisions = std::vector<const Revision*>;
using Digests = std::vector<std::uint64_t>;

Digests digest_replicas(Call& call, Pools& pools, const Revisions& revisions, std::size_t replica) {
  Backend& backend = pools.backend();
  const Queue queue = backend.queue(backend.devices()[replica], Lane::download);
  Digests digests;
  std::vector<ConstBytes> batch;
  std::size_t batch_bytes = 0;
  for (const Revision* revision : revisions) {
    const Pack::Replica& copy = revision->pack->replicas[replica];
    backend.order_after(queue, copy.ready);
    batch.emplace_back(copy.data() + revision->offset, revision->bytes);
    batch_bytes += revision->bytes;
    if (batch_bytes < gib && revision != revisions.back()) continue;

    const std::size_t scratch_bytes = backend.digest_scratch_bytes(batch);
    Block scratch = pools.on(queue.device).allocate(scratch_bytes);
    Block pinned = pools.pinned().allocate(scratch_bytes);
    try {
      const Digests some = backend.digest(batch, scratch.bytes(), pinned.bytes(), queue);
      digests.insert(digests.end(), some.begin(), some.end());
    } catch (...) {
      for (Block* block : {&scratch, &pinned}) block->hold_until(record_or_never(backend, queue));
      throw;
    }
    batch.clear();
    batch_bytes = 0;
    call.keep_alive();
  }
  return digests;
}

std::uint64_t digest_of_store(const Revisions& revisions, const Digests& digests) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < revisions.size(); ++i) {
    const Revision& revision = *revisions[i];
    const std::string line = fmt::format("{} {} {:016x}", revision.name,
                                         describe(revision.dtype, revision.shape), digests[i]);
    sum += digest_bytes(std::as_bytes(std::span(line)));
  }
  return sum;
}

}  // namespace

VerifyReport verify_replicas(Call& call, Runtime& runtime, const Version& version, int reference) {
  const std::size_t devices = runtime.backend().devices().size();
  Revisions revisions;
  std::vector<Digests> digests;
  call.attempt([&] {
    revisions = version.arrays.sorted();
    const std::size_t replicas = runtime.backend().is_host() ? 1 : devices;
    for (std::size_t replica = 0; replica < replicas; ++replica) {
      digests.push_back(digest_replicas(call, *runtime.pools, revisions, replica));
    }
  });
  call.agree();

  const Message message = call.broadcast(MessageWriter().put_list(digests[0]).take(), reference);
  const auto expected = MessageReader(message).get_list<std::uint64_t>();
  MessageWriter findings;
  findings.put(devices);
  for (std::size_t device = 0; device < devices; ++device) {
    const Digests& found = digests[device % digests.size()];
    for (std::size_t i = 0; i < revisions.size(); ++i) {
      if (found[i] != expected.at(i)) findings.put(static_cast<int>(device)).put(i);
    }
  }

  VerifyReport report{version.number(), digest_of_store(revisions, expected), 0, {}};
  const std::vector<Message> all_findings = call.all_gather(findings.take());
  for (int rank = 0; rank < call.ranks(); ++rank) {
    MessageReader reader(all_findings[rank]);
    report.replicas += reader.get<std::size_t>();
    while (!reader.done()) {
      const int device = reader.get<int>();
      const std::string_view name = revisions.at(reader.get<std::size_t>())->name;
      report.mismatches.push_back({std::string(name), rank, device});
    }
  }
  return report;
}

}  // namespace repliq::detail
