#include "memory/digests.hpp"

#include <array>
#include <map>

#include "core/array_access.hpp"
#include "core/digest.hpp"
#include "core/parallel_for.hpp"
#include "core/units.hpp"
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

DigestReader start_hashes(Pools& pools, std::span<const Array> arrays, Stream stream,
                          FunctionRef<std::uint64_t(ConstBytes)> on_host) {
  struct Launch {
    std::vector<std::size_t> positions;
    std::shared_ptr<PendingDigests> digests;
  };
  std::vector<Launch> launches;
  const auto launch = [&](std::span<const Array> from, std::vector<std::size_t> positions) {
    std::vector<ConstBytes> runs;
    runs.reserve(from.size());
    for (const Array& array : from) runs.emplace_back(bytes_of(array), array.bytes());
    auto pending = std::make_shared<PendingDigests>(pools, runs, Queue{from[0].device(), stream});
    for (const Array& array : from) {
      if (const auto& storage = ArrayAccess::storage(array))
        storage->hold_until(pending->finished());
    }
    launches.push_back({std::move(positions), std::move(pending)});
  };

  std::map<int, std::pair<std::vector<Array>, std::vector<std::size_t>>> in_place;
  std::vector<std::uint64_t> digests(arrays.size());
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Array& array = arrays[index];
    const Queue queue{array.device(), stream};
    if (queue.device.is_host()) {
      const Array packed = array.contiguous() ? array : packed_copy(pools, array, queue);
      digests[index] = on_host(ConstBytes{bytes_of(packed), packed.bytes()});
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
  return start_hashes(pools, arrays, stream, [](ConstBytes bytes) { return digest_bytes(bytes); });
}

DigestReader start_checksums(Pools& pools, std::span<const Array> arrays, Stream stream,
                             std::size_t threads) {
  return start_hashes(pools, arrays, stream, [&](ConstBytes bytes) {
    std::atomic<std::uint64_t> sum = 0;
    parallel_for(ceil_div(bytes.size(), mib), threads, [&](std::size_t piece) {
      const ConstBytes rest = bytes.subspan(piece * mib);
      sum += digest_term(checksum_bytes(rest.first(std::min(rest.size(), mib))), piece);
    });
    return sum.load();
  });
}

std::uint64_t digest_values(Pools& pools, const Array& array, Stream stream) {
  return start_digests(pools, {&array, 1}, stream)()[0];
}

}  // namespace repliq::detail
