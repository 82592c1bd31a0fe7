// The kernels behind deltas and digests, which the public API runs only between ranks.

#include <cstring>
#include <random>

#include "device/gpus.hpp"
#include "device/host/kernels.hpp"
#include "harness.hpp"
#include "memory/pools.hpp"

namespace bench {
namespace {

using namespace repliq::detail;

void kernels() {
  const std::size_t bytes = check_only() ? mib : 256 * mib;
  Pools pools(make_cuda_backend({0}), nullptr, {}, Log(0, repliq::LogLevel::warn));
  Backend& backend = pools.backend();
  const Queue queue = backend.queue(backend.devices()[0], Lane::background);
  const auto on_gpu = [&](std::size_t size) { return pools.on(queue.device).allocate(size); };
  const auto finish = [&] { wait(backend.record(queue)); };

  // One bf16 element in 100 differs.
  const Block old_values = pools.pinned().allocate(bytes);
  const Block new_values = pools.pinned().allocate(bytes);
  std::mt19937_64 random(1);
  for (std::size_t at = 0; at < bytes / 8; ++at)
    reinterpret_cast<std::uint64_t*>(old_values.data())[at] = random();
  std::memcpy(new_values.data(), old_values.data(), bytes);
  for (std::size_t i = 0; i < bytes / 200; ++i) new_values.data()[random() % bytes] ^= std::byte{1};
  const Block base = on_gpu(bytes);
  const Block now = on_gpu(bytes);
  const Block target = on_gpu(bytes);
  backend.copy(base.data(), queue.device, old_values.bytes().first(bytes), {}, queue);
  backend.copy(now.data(), queue.device, new_values.bytes().first(bytes), {}, queue);
  finish();

  const auto [device_bytes, pinned_bytes] = backend.delta_scratch_bytes(bytes);
  const Block device_scratch = on_gpu(device_bytes);
  const Block pinned_scratch = pools.pinned().allocate(pinned_bytes);
  const DeltaScratch scratch{device_scratch.bytes(), pinned_scratch.bytes()};
  const Block out = pools.pinned().allocate(bytes / 2);
  const DeltaShape shape{bytes / 2, 2};
  std::vector<std::byte> expected(bytes / 2);
  expected.resize(find_delta_bytes(new_values.data(), old_values.data(), shape, expected));
  const ConstBytes values = now.bytes().first(bytes);

  std::size_t delta_bytes = 0;
  std::uint64_t digest = 0;
  const auto timings = race(
      15, [] {},
      {{"delta",
        [&] {
          delta_bytes = backend.find_delta(now.data(), base.data(), shape,
                                           out.bytes().first(bytes / 2), scratch, queue);
        },
        [&] {
          require(std::ranges::equal(out.bytes().first(delta_bytes), expected), "the host's delta");
        }},
       {"digest",
        [&] {
          const auto read = backend.digest({&values, 1}, scratch.device, scratch.pinned, queue);
          wait(backend.record(queue));
          digest = read()[0];
        },
        [&] {
          require(digest == digest_bytes(new_values.bytes().first(bytes)), "the host's digest");
        }},
       {"a copy on the GPU",
        [&] {
          backend.copy(target.data(), queue.device, values, queue.device, queue);
          finish();
        },
        [] {}}});
  report("delta.find.gpu", {timings[0], timings[2]});
  report("digest.gpu", {timings[1], timings[2]});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_case(argc, argv, {{"kernels", bench::kernels}});
}
