#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <cuda_runtime_api.h>

#include "core/byte_layout.hpp"
#include "device/backend.hpp"

// The host's side of each kernel. The stream's GPU must be current.
namespace repliq::detail {

/// The entry points, from kernels.cu.
const void* strided_entry();
const void* convert_entry();
const void* digest_entry();

/// A kernel's first use loads it, which can wait for the whole GPU, so that is done at start-up.
void load_kernels();

void gather_on_gpu(Bytes target, const std::byte* source, const ByteLayout& layout,
                   cudaStream_t stream);
void scatter_on_gpu(std::byte* target, const ByteLayout& layout, ConstBytes source,
                    cudaStream_t stream);
void fill_on_gpu(std::byte* target, const ByteLayout& layout, std::size_t bytes,
                 std::uint64_t pattern, cudaStream_t stream);
void convert_on_gpu(Conversion conversion, cudaStream_t stream);

std::size_t gpu_digest_scratch_bytes(std::span<const ConstBytes> runs);
std::vector<std::uint64_t> digest_on_gpu(std::span<const ConstBytes> runs, Bytes scratch,
                                         Bytes pinned_scratch, cudaStream_t stream);

}  // namespace repliq::detail
