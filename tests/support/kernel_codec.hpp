#pragma once

#include <cstring>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "sim/step_kernels.hpp"

// The GPU's codec of steps with no GPU around it. Each buffer has its exact size, for sanitizers.
namespace repliq::test {

/// Returns the delta, and the values' digest.
inline std::pair<std::vector<std::byte>, std::uint64_t> encode_as_on_gpu(
    const detail::StepJob& job) {
  std::uint32_t size = 0;
  std::vector<std::uint32_t> scratch(detail::EncodeArgs::scratch_bytes(job) / 4, 0xa5a5a5a5);
  std::vector<std::uint32_t> out(scratch.size());
  std::vector<std::uint64_t> digests(job.blocks());
  const detail::EncodeArgs args{job, scratch.data(), digests.data(), &size, out.data(), out.size()};
  sim::run_encode_kernel(args, job.blocks());
  sim::run_join_kernel(args, job.blocks());
  const auto bytes = std::as_bytes(std::span(out).first(size));
  return {{bytes.begin(), bytes.end()}, std::reduce(digests.begin(), digests.end())};
}

/// Returns the values' digest, or nothing unless the blocks have the sizes of their headers.
inline std::optional<std::uint64_t> decode_as_on_gpu(const detail::StepJob& job,
                                                     std::span<const std::byte> delta) {
  std::vector<std::uint32_t> starts;
  const auto note = [&](std::size_t, std::size_t offset, const auto&) {
    starts.push_back(offset / 4);
  };
  if (!detail::for_each_block(job, delta.data(), delta.size(), note)) return std::nullopt;
  std::vector<std::uint32_t> words(delta.size() / 4);
  std::memcpy(words.data(), delta.data(), delta.size());
  std::vector<std::uint64_t> digests(job.blocks());
  sim::run_decode_kernel({job, words.data(), words.size(), starts.data(), digests.data()},
                         job.blocks());
  return std::reduce(digests.begin(), digests.end());
}

}  // namespace repliq::test
