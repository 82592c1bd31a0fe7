#include "core/units.hpp"
#include "device/cuda/kernels.hpp"
#include "device/cuda/runtime.hpp"
#include "device/cuda/step_decoder.hpp"
#include "device/cuda/step_encoder.hpp"

// Both scratch areas start with what the digest needs. On the device the coded blocks follow, and
// in pinned memory a table of where they start, or the size of them all.
namespace repliq::detail {
namespace {

std::size_t digest_part(const StepJob& job) {
  return round_up(gpu_digest_scratch_bytes(job.bytes, 1), block_alignment);
}

std::uint32_t* after_digest(const StepJob& job, Bytes scratch) {
  return reinterpret_cast<std::uint32_t*>(scratch.data() + digest_part(job));
}

std::uint64_t finish_with_digest(const StepJob& job, const StepScratch& scratch,
                                 cudaStream_t stream) {
  const ConstBytes values(job.values, job.bytes);
  const DigestReader read = digest_on_gpu({&values, 1}, scratch.device, scratch.pinned, stream);
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  return read()[0];
}

}  // namespace

std::pair<std::size_t, std::size_t> gpu_step_scratch_bytes(const StepJob& job) {
  return {digest_part(job) + job.bytes + 8 * job.blocks(), digest_part(job) + 4 * job.blocks()};
}

CodingResult encode_steps_on_gpu(const StepJob& job, Bytes out, const StepScratch& scratch,
                                 cudaStream_t stream) {
  EncodeArgs args{job, after_digest(job, scratch.device), after_digest(job, scratch.pinned),
                  reinterpret_cast<std::uint32_t*>(out.data()), out.size() / 4};
  launch_kernel(encode_entry(), job.blocks(), &args, stream);
  launch_kernel(join_entry(), job.blocks(), &args, stream);
  const std::uint64_t digest = finish_with_digest(job, scratch, stream);
  return {*args.size <= args.out_words ? std::size_t{4} * *args.size : 0, digest};
}

std::optional<std::uint64_t> decode_steps_on_gpu(const StepJob& job, ConstBytes delta,
                                                 const StepScratch& scratch, cudaStream_t stream) {
  std::uint32_t* const starts = after_digest(job, scratch.pinned);
  const auto note = [&](std::size_t index, std::size_t offset, const BlockHeader& /*header*/) {
    starts[index] = static_cast<std::uint32_t>(offset / 4);
  };
  if (!for_each_block(job, delta.data(), delta.size(), note)) return std::nullopt;
  std::uint32_t* const words = after_digest(job, scratch.device);
  check(cudaMemcpyAsync(words, delta.data(), delta.size(), cudaMemcpyHostToDevice, stream),
        "cudaMemcpyAsync");
  DecodeArgs args{job, words, delta.size() / 4, starts};
  launch_kernel(decode_entry(), job.blocks(), &args, stream);
  return finish_with_digest(job, scratch, stream);
}

}  // namespace repliq::detail
