#include "memory/digests.hpp"

namespace repliq::detail {

PendingDigests::PendingDigests(Pools& pools, std::span<const ConstBytes> runs, Queue queue) {
  Backend& backend = pools.backend();
  std::size_t bytes = 0;
  for (const ConstBytes run : runs) bytes += run.size();
  const std::size_t scratch_bytes = backend.digest_scratch_bytes(bytes, runs.size());
  Block scratch = pools.on(queue.device).allocate(scratch_bytes);
  pinned_ = pools.pinned().allocate(scratch_bytes);
  try {
    read_ = backend.digest(runs, scratch.bytes(), pinned_.bytes(), queue);
    finished_ = backend.record(queue);
  } catch (...) {
    for (Block* block : {&scratch, &pinned_}) block->hold_until(record_or_never(backend, queue));
    throw;
  }
  for (Block* block : {&scratch, &pinned_}) block->hold_until(finished_);
}

const std::vector<std::uint64_t>& PendingDigests::get() {
  wait(finished_);
  std::call_once(once_, [&] { digests_ = read_(); });
  return digests_;
}

}  // namespace repliq::detail
