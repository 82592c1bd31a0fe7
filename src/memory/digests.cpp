#include "memory/digests.hpp"

#include <array>
#include <map>

#include "core/array_access.hpp"
#include "device/host/kernels.hpp"
#include "memory/array_copy.hpp"
#include "memory/new_array.hpp"

namespace repliq::detail {
namespace {

Array packed_copy(Pools& pools, const Array& array, Queue queue) {
  Array packed = allocate_array(pools, array.dtype(), array.shape(), queue, {});
  copy_array(pools, packed, array, queue.stream);
  return packed;
}

}  // namespace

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

DigestReader start_digests(Pools& pools, std::span<const Array> arrays, Stream stream) {
  struct Launch {
    std::vector<std::size_t> positions;
    std::shared_ptr<PendingDigests> digests;
  };
  std::vector<Launch> launches;
  const auto launch = [&](std::span<const Array> from, std::vector<std::size_t> positions) {
    std::vector<ConstBytes> runs;
    runs.reserve(from.size());
    for (const Array& array : from) runs.emplace_back(bytes_of(array), array.bytes());
    launches.push_back({std::move(positions), std::make_shared<PendingDigests>(
                                                  pools, runs, Queue{from[0].device(), stream})});
  };

  std::map<int, std::pair<std::vector<Array>, std::vector<std::size_t>>> in_place;
  std::vector<std::uint64_t> digests(arrays.size());
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Array& array = arrays[index];
    const Queue queue{array.device(), stream};
    if (queue.device.is_host()) {
      const Array packed = array.contiguous() ? array : packed_copy(pools, array, queue);
      digests[index] = digest_bytes({bytes_of(packed), packed.bytes()});
    } else if (array.contiguous() &&
               reinterpret_cast<std::uintptr_t>(array.data()) % vector_bytes == 0) {
      in_place[queue.device.index()].first.push_back(array);
      in_place[queue.device.index()].second.push_back(index);
    } else {
      launch(std::array{packed_copy(pools, array, queue)}, {index});
    }
  }
  for (auto& [device, batch] : in_place) launch(batch.first, std::move(batch.second));

  return [launches = std::move(launches), digests = std::move(digests)] {
    std::vector<std::uint64_t> all = digests;
    for (const auto& [positions, pending] : launches) {
      for (std::size_t run = 0; const std::uint64_t digest : pending->get())
        all[positions[run++]] = digest;
    }
    return all;
  };
}

std::uint64_t digest_values(Pools& pools, const Array& array, Stream stream) {
  return start_digests(pools, {&array, 1}, stream)()[0];
}

}  // namespace repliq::detail
