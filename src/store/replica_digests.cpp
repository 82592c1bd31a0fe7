#include "store/replica_digests.hpp"

namespace repliq::detail {
namespace {

std::vector<std::uint64_t> digest_batch(Pools& pools, const std::vector<ConstBytes>& batch,
                                        std::size_t bytes, Queue queue) {
  Backend& backend = pools.backend();
  const std::size_t scratch_bytes = backend.digest_scratch_bytes(bytes, batch.size());
  Block scratch = pools.on(queue.device).allocate(scratch_bytes);
  Block pinned = pools.pinned().allocate(scratch_bytes);
  try {
    return backend.digest(batch, scratch.bytes(), pinned.bytes(), queue);
  } catch (...) {
    for (Block* block : {&scratch, &pinned}) block->hold_until(record_or_never(backend, queue));
    throw;
  }
}

}  // namespace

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
      const std::vector<std::uint64_t> found = digest_batch(*runtime.pools, batch, bytes, queue);
      for (std::size_t i = 0; i < members.size(); ++i) digests[replica][members[i]] = found[i];
    }
  }
  return digests;
}

}  // namespace repliq::detail
