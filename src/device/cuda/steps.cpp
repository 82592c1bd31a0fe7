#include <numeric>

#include "device/cuda/kernels.hpp"
#include "device/cuda/runtime.hpp"
#include "device/cuda/step_decoder.hpp"
#include "device/cuda/step_encoder.hpp"

// The scratch area on the device holds the coded blocks. The pinned one starts with each block's
// part of the digest, and goes on with a table of where they start, or with the size of them all.
namespace repliq::detail {
namespace {

std::uint64_t* digests_in(const StepScratch& scratch) {
  return reinterpret_cast<std::uint64_t*>(scratch.pinned.data());
}

std::uint32_t* after_digests(const StepJob& job, const StepScratch& scratch) {
  return reinterpret_cast<std::uint32_t*>(digests_in(scratch) + job.blocks());
}

std::uint64_t wait_for_digest(const StepJob& job, const StepScratch& scratch, cudaStream_t stream) {
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  return std::reduce(digests_in(scratch), digests_in(scratch) + job.blocks());
}

}  // namespace

std::pair<std::size_t, std::size_t> gpu_step_scratch_bytes(const StepJob& job) {
  return {EncodeArgs::scratch_bytes(job), (8 + 4) * job.blocks()};
}

CodingResult encode_steps_on_gpu(const StepJob& job, Bytes out, const StepScratch& scratch,
                                 cudaStream_t stream) {
  EncodeArgs args{job,
                  reinterpret_cast<std::uint32_t*>(scratch.device.data()),
                  digests_in(scratch),
                  after_digests(job, scratch),
                  reinterpret_cast<std::uint32_t*>(out.data()),
                  out.size() / 4};
  launch_kernel(encode_entry(), job.blocks(), &args, stream);
  launch_kernel(join_entry(), job.blocks(), &args, stream);
  const std::uint64_t digest = wait_for_digest(job, scratch, stream);
  return {*args.size <= args.out_words ? std::size_t{4} * *args.size : 0, digest};
}

std::optional<std::uint64_t> decode_steps_on_gpu(const StepJob& job, ConstBytes delta,
                                                 const StepScratch& scratch, cudaStream_t stream) {
  std::uint32_t* const starts = after_digests(job, scratch);
  const auto note = [&](std::size_t index, std::size_t offset, const BlockHeader& /*header*/) {
    starts[index] = static_cast<std::uint32_t>(offset / 4);
  };
  if (!for_each_block(job, delta.data(), delta.size(), note)) return std::nullopt;
  auto* const words = reinterpret_cast<std::uint32_t*>(scratch.device.data());
  check(cudaMemcpyAsync(words, delta.data(), delta.size(), cudaMemcpyHostToDevice, stream),
        "cudaMemcpyAsync");
  DecodeArgs args{job, words, delta.size() / 4, starts, digests_in(scratch)};
  launch_kernel(decode_entry(), job.blocks(), &args, stream);
  return wait_for_digest(job, scratch, stream);
}

}  // namespace repliq::detail
