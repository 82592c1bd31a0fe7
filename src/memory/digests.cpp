#include "memory/digests.hpp"

#include "core/array_access.hpp"
#include "device/host/kernels.hpp"
#include "memory/array_copy.hpp"
#include "memory/new_array.hpp"

namespace repliq::detail {

PendingDigests::PendingDigests(Pools& pools, std::span<const ConstBytes> runs, Queue queue) {
  Backend& backend = pools.backend_of(queue.device);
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

std::uint64_t digest_values(Pools& pools, const Array& array, Stream stream) {
  const Queue queue{array.device(), stream};
  const ConstBytes run(bytes_of(array), array.bytes());
  const bool aligned =
      queue.device.is_host() || reinterpret_cast<std::uintptr_t>(run.data()) % 16 == 0;
  if (!array.contiguous() || (!aligned && !run.empty())) {
    const Array packed = allocate_array(pools, array.dtype(), array.shape(), queue, {});
    copy_array(pools, packed, array, stream);
    return digest_values(pools, packed, stream);
  }
  return queue.device.is_host() ? digest_bytes(run)
                                : PendingDigests(pools, {&run, 1}, queue).get()[0];
}

std::vector<std::uint64_t> digest_values(Pools& pools, std::span<const Array> arrays,
                                         Stream stream) {
  std::vector<std::uint64_t> digests(arrays.size());
  std::vector<ConstBytes> runs;
  std::vector<std::size_t> positions;
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Array& array = arrays[index];
    if (array.contiguous() && array.device() == arrays[0].device() &&
        reinterpret_cast<std::uintptr_t>(array.data()) % vector_bytes == 0) {
      runs.emplace_back(bytes_of(array), array.bytes());
      positions.push_back(index);
    } else {
      digests[index] = digest_values(pools, array, stream);
    }
  }
  if (runs.empty()) return digests;
  PendingDigests together(pools, runs, {arrays[0].device(), stream});
  for (std::size_t run = 0; const std::uint64_t digest : together.get())
    digests[positions[run++]] = digest;
  return digests;
}

}  // namespace repliq::detail
