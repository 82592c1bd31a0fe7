#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <cuda_runtime_api.h>

#include "core/byte_layout.hpp"
#include "device/backend.hpp"
#include "device/cuda/kernel_bodies.hpp"

// The host's side of each kernel. The stream's GPU must be current.
namespace repliq::detail {

/// The entry points, from kernels.cu.
const void* strided_entry();
const void* convert_entry();
const void* combine_entry();
const void* bucket_entry();
const void* digest_entry();
const void* encode_entry();
const void* join_entry();
const void* decode_entry();

/// Every kernel takes one argument, and blocks of threads_per_block.
void launch_kernel(const void* kernel, std::size_t blocks, void* argument, cudaStream_t stream);

/// A kernel's first use loads it, which can wait for the whole GPU, so that is done at start-up.
void load_kernels();

void gather_on_gpu(Bytes target, const std::byte* source, const ByteLayout& layout,
                   cudaStream_t stream);
void scatter_on_gpu(std::byte* target, const ByteLayout& layout, ConstBytes source,
                    cudaStream_t stream);
void fill_on_gpu(std::byte* target, const ByteLayout& layout, std::size_t bytes,
                 std::uint64_t pattern, cudaStream_t stream);
void convert_on_gpu(Conversion conversion, cudaStream_t stream);
void combine_on_gpu(const Combination& job, cudaStream_t stream);
void copy_bucket_on_gpu(BucketCopy job, cudaStream_t stream);

std::size_t gpu_digest_scratch_bytes(std::size_t bytes, std::size_t runs);
DigestReader digest_on_gpu(std::span<const ConstBytes> runs, Bytes scratch, Bytes pinned_scratch,
                           cudaStream_t stream);

std::pair<std::size_t, std::size_t> gpu_step_scratch_bytes(const StepJob& job);
CodingResult encode_steps_on_gpu(const StepJob& job, Bytes out, const StepScratch& scratch,
                                 cudaStream_t stream);
std::optional<std::uint64_t> decode_steps_on_gpu(const StepJob& job, ConstBytes delta,
                                                 const StepScratch& scratch, cudaStream_t stream);

}  // namespace repliq::detail
