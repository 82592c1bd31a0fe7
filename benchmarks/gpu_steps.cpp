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

/// Gaussian weights, before and after a step that moves each by about `rate`.
void make_step(Bytes before, Bytes after, ElementType type, float rate) {
  std::mt19937_64 random(1);
  std::normal_distribution<float> weight(0, 0.1F);
  std::normal_distribution<float> move(0, rate);
  const auto write = [&](Bytes values, std::size_t at, float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = type.bytes == 2 ? (bits + 0x8000) >> 16 : bits;
    std::memcpy(&values[at], &rounded, type.bytes);
  };
  for (std::size_t at = 0; at < before.size(); at += type.bytes) {
    const float old = weight(random);
    write(before, at, old);
    write(after, at, old + move(random));
  }
}

void kernels_on(const std::string& suffix, std::size_t bytes, repliq::DType dtype, float rate) {
  const ElementType type = element_type(dtype);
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
  make_step(before.bytes(), after.bytes(), type, rate);
  const Block base = on_gpu(bytes);
  const Block now = on_gpu(bytes);
  const Block target = on_gpu(bytes);
  copy(base, queue.device, before, {});
  copy(now, queue.device, after, {});

  const StepJob encoding{type, bytes, now.data(), base.data()};
  const StepJob decoding{type, bytes, target.data(), base.data()};
  const auto [device_bytes, pinned_bytes] = backend.step_scratch_bytes(encoding);
  const Block device_scratch = on_gpu(device_bytes);
  const Block pinned_scratch =
      pools.pinned().allocate(std::max(pinned_bytes, backend.digest_scratch_bytes(bytes, 1)));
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
  report("step.encode.gpu" + suffix, {timings[0], timings[3]});
  report("step.apply.gpu" + suffix, {timings[1], timings[3]});
  if (suffix.empty()) report("digest.gpu", {timings[2], timings[3]});
}

void kernels() {
  using repliq::DType;
  const std::size_t chunk = check_only() ? mib / 4 : 4 * mib;
  // In bf16, the small rate changes one weight in 100, and the large one a sixth of them.
  kernels_on("", check_only() ? mib : 256 * mib, DType::bf16, 1.5e-6F);
  kernels_on(".chunk", chunk, DType::bf16, 1.5e-6F);
  kernels_on(".chunk.large", chunk, DType::bf16, 5e-5F);
  kernels_on(".chunk.fp32", chunk, DType::f32, 1.5e-6F);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_case(argc, argv, {{"kernels", bench::kernels}});
}
