#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "sim/step_kernels.hpp"

// The GPU's codec of steps with no GPU around it. Each buffer has its exact size, for sanitizers.
namespace repliq::test {

inline std::vector<std::byte> encode_as_on_gpu(const detail::StepJob& job) {
  std::uint32_t size = 0;
  detail::EncodeArgs args{job, nullptr, &size, nullptr, 0};
  std::vector<std::uint32_t> slots(args.slots_bytes() / 4, 0xa5a5a5a5);
  std::vector<std::uint32_t> out(slots.size());
  args = {job, slots.data(), &size, out.data(), out.size()};
  sim::run_encode_kernel(args, job.blocks());
  sim::run_join_kernel(args, job.blocks());
  const auto bytes = std::as_bytes(std::span(out).first(size));
  return {bytes.begin(), bytes.end()};
}

/// Says whether the blocks have the sizes of their headers.
inline bool decode_as_on_gpu(const detail::StepJob& job, std::span<const std::byte> delta) {
  std::vector<std::uint32_t> starts;
  const auto note = [&](std::size_t, std::size_t offset, const auto&) {
    starts.push_back(offset / 4);
  };
  if (!detail::for_each_block(job, delta.data(), delta.size(), note)) return false;
  std::vector<std::uint32_t> words(delta.size() / 4);
  std::memcpy(words.data(), delta.data(), delta.size());
  sim::run_decode_kernel({job, words.data(), words.size(), starts.data()}, job.blocks());
  return true;
}

}  // namespace repliq::test
