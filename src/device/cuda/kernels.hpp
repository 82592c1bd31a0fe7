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
const void* delta_entry();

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

std::pair<std::size_t, std::size_t> gpu_delta_scratch_bytes(std::size_t bytes);
std::size_t find_delta_on_gpu(const std::byte* now, const std::byte* base, DeltaShape shape,
                              Bytes out, const DeltaScratch& scratch, cudaStream_t stream);
void apply_delta_on_gpu(std::byte* target, const std::byte* base, DeltaShape shape,
                        ConstBytes delta, const DeltaScratch& scratch, cudaStream_t stream);

}  // namespace repliq::detail
