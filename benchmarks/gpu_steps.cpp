// The kernels that code and apply steps, which the public API runs only between ranks.

#include <bit>
#include <cstring>
#include <random>

#include "device/gpus.hpp"
#include "device/host/kernels.hpp"
#include "harness.hpp"
#include "memory/pools.hpp"

namespace bench {
namespace {

using namespace repliq::detail;
using repliq::Device;

/// Gaussian weights in bf16, before and after a step that changes about one in 100.
void make_step(Bytes before, Bytes after) {
  std::mt19937_64 random(1);
  std::normal_distribution<float> weight(0, 0.1F);
  std::normal_distribution<float> move(0, 1.5e-6F);
  const auto bf16 = [](float value) {
    return (std::bit_cast<std::uint32_t>(value) + 0x8000) >> 16;
  };
  for (std::size_t at = 0; at < before.size() / 2; ++at) {
    const float old = weight(random);
    reinterpret_cast<std::uint16_t*>(before.data())[at] = bf16(old);
    reinterpret_cast<std::uint16_t*>(after.data())[at] = bf16(old + move(random));
  }
}

void kernels() {
  const std::size_t bytes = check_only() ? mib : 256 * mib;
  Pools pools(make_cuda_backend({0}), nullptr, {}, Log(0, repliq::LogLevel::warn));
  Backend& backend = pools.backend();
  const Queue queue = backend.queue(backend.devices()[0], Lane::background);
  const auto on_gpu = [&](std::size_t size) { return pools.on(queue.device).allocate(size); };
  const auto copy = [&](const Block& target, Device to, const Block& source, Device from) {
    backend.copy(target.data(), to, source.bytes().first(bytes), from, queue);
    wait(backend.record(queue));
  };

  const Block before = pools.pinned().allocate(bytes);
  const Block after = pools.pinned().allocate(bytes);
  make_step(before.bytes(), after.bytes());
  const Block base = on_gpu(bytes);
  const Block now = on_gpu(bytes);
  const Block target = on_gpu(bytes);
  copy(base, queue.device, before, {});
  copy(now, queue.device, after, {});

  const ElementType type = element_type(repliq::DType::bf16);
  const StepJob encoding{type, bytes, now.data(), base.data()};
  const StepJob decoding{type, bytes, target.data(), base.data()};
  const auto [device_bytes, pinned_bytes] = backend.step_scratch_bytes(encoding);
  const Block device_scratch = on_gpu(device_bytes);
  const Block pinned_scratch = pools.pinned().allocate(pinned_bytes);
  const StepScratch scratch{device_scratch.bytes(), pinned_scratch.bytes()};
  const Block delta = pools.pinned().allocate(bytes / 2);
  std::vector<std::byte> expected(bytes / 2);
  const CodingResult on_host =
      encode_steps_on_host({type, bytes, after.data(), before.data()}, expected);
  expected.resize(on_host.bytes);

  CodingResult coded{};
  std::optional<std::uint64_t> applied;
  std::uint64_t digest = 0;
  const ConstBytes values = now.bytes().first(bytes);
  const auto clear_target = [&] { copy(target, queue.device, base, queue.device); };
  const auto timings = race(
      15, clear_target,
      {{"coding", [&] { coded = backend.encode_steps(encoding, delta.bytes(), scratch, queue); },
        [&] {
          require(std::ranges::equal(delta.bytes().first(coded.bytes), expected) &&
                      coded.digest == on_host.digest,
                  "the host's delta");
        }},
       {"applying",
        [&] {
          applied =
              backend.decode_steps(decoding, delta.bytes().first(coded.bytes), scratch, queue);
        },
        [&] { require(applied == on_host.digest, "the new values"); }},
       {"digest",
        [&] {
          const auto read = backend.digest({&values, 1}, scratch.device, scratch.pinned, queue);
          wait(backend.record(queue));
          digest = read()[0];
        },
        [&] { require(digest == on_host.digest, "the host's digest"); }},
       {"a copy on the GPU", clear_target, [] {}}});
  report("step.encode.gpu", {timings[0], timings[3]});
  report("step.apply.gpu", {timings[1], timings[3]});
  report("digest.gpu", {timings[2], timings[3]});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_case(argc, argv, {{"kernels", bench::kernels}});
}
