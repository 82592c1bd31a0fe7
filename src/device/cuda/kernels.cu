#include "core/bucket_copy.hpp"
#include "device/cuda/kernel_bodies.hpp"
#include "device/cuda/step_decoder.hpp"
#include "device/cuda/step_encoder.hpp"

namespace repliq::detail {

constexpr unsigned warp_threads = 32;
using WarpSums = std::uint64_t[threads_per_block / warp_threads];

__global__ void strided_kernel(const __grid_constant__ StridedArgs args) {
  const std::int64_t block_threads = blockDim.x;
  strided_thread(args, blockIdx.x * block_threads + threadIdx.x, gridDim.x * block_threads);
}

__global__ void convert_kernel(const Conversion args) {
  const std::int64_t block_threads = blockDim.x;
  convert_elements(args, blockIdx.x * block_threads + threadIdx.x, gridDim.x * block_threads);
}

__global__ void combine_kernel(const __grid_constant__ CombineArgs args) {
  const std::int64_t block_threads = blockDim.x;
  combine_thread(args, blockIdx.x * block_threads + threadIdx.x, gridDim.x * block_threads);
}

__global__ void bucket_kernel(const __grid_constant__ BucketCopy args) {
  // The table lies in host memory, so one thread reads each entry for its whole block.
  __shared__ BucketTile shared_tile;
  __shared__ ByteAxis shared_axes[BucketTile::most_axes];
  for (std::size_t index = blockIdx.x; index < args.tile_count; index += gridDim.x) {
    if (threadIdx.x == 0) {
      BucketTile entry = args.tile(index);
      for (std::uint64_t axis = 0; axis < entry.axis_count; ++axis)
        shared_axes[axis] = entry.axes[axis];
      entry.axes = shared_axes;
      shared_tile = entry;
    }
    __syncthreads();
    const BucketTile tile = shared_tile;
    bucket_thread(args, tile, threadIdx.x, blockDim.x);
    __syncthreads();
  }
}

__global__ void digest_kernel(const DigestArgs args) {
  __shared__ WarpSums warp_sums;

  const DigestPiece piece = args.pieces[blockIdx.x];
  std::uint64_t sum = digest_thread(piece, threadIdx.x);
  for (unsigned distance = warp_threads / 2; distance > 0; distance /= 2) {
    sum += __shfl_down_sync(0xffffffff, sum, distance);
  }
  if (threadIdx.x % warp_threads == 0) warp_sums[threadIdx.x / warp_threads] = sum;
  __syncthreads();

  if (threadIdx.x == 0) {
    std::uint64_t total = 0;
    for (const std::uint64_t part : warp_sums) total += part;
    args.sums[blockIdx.x] = total;
  }
}

/// A block of threads, as step_block.hpp describes it.
struct GpuTeam {
  template <class Work>
  __device__ void each(Work work) {
    __syncthreads();
    work(threadIdx.x);
    __syncthreads();
  }
  template <class Work>
  __device__ std::uint64_t scan(ThreadSums& before, Work work) {
    __syncthreads();
    const std::uint64_t own = work(threadIdx.x);
    const unsigned lane = threadIdx.x % warp_threads;
    std::uint64_t sum = own;
    for (unsigned distance = 1; distance < warp_threads; distance *= 2) {
      const std::uint64_t lower = __shfl_up_sync(0xffffffff, sum, distance);
      if (lane >= distance) sum += lower;
    }
    if (lane == warp_threads - 1) warp_sums[threadIdx.x / warp_threads] = sum;
    __syncthreads();
    std::uint64_t total = 0;
    for (unsigned warp = 0; warp < threads_per_block / warp_threads; ++warp) {
      if (warp == threadIdx.x / warp_threads) before[threadIdx.x] = total + sum - own;
      total += warp_sums[warp];
    }
    __syncthreads();
    return total;
  }

  WarpSums& warp_sums;
};

__global__ void __launch_bounds__(threads_per_block, 4)
    encode_kernel(const __grid_constant__ EncodeArgs args) {
  __shared__ WarpSums warp_sums;
  __shared__ EncoderMemory memory;
  GpuTeam team{warp_sums};
  encode_team(team, args, blockIdx.x, memory);
}

__global__ void __launch_bounds__(threads_per_block) join_kernel(const EncodeArgs args) {
  __shared__ WarpSums warp_sums;
  __shared__ ThreadSums memory;
  GpuTeam team{warp_sums};
  join_team(team, args, blockIdx.x, memory);
}

__global__ void __launch_bounds__(threads_per_block, 4) decode_kernel(const DecodeArgs args) {
  __shared__ WarpSums warp_sums;
  __shared__ DecoderMemory memory;
  GpuTeam team{warp_sums};
  decode_team(team, args, blockIdx.x, memory);
}

const void* encode_entry() { return reinterpret_cast<const void*>(&encode_kernel); }
const void* join_entry() { return reinterpret_cast<const void*>(&join_kernel); }
const void* decode_entry() { return reinterpret_cast<const void*>(&decode_kernel); }
const void* strided_entry() { return reinterpret_cast<const void*>(&strided_kernel); }
const void* convert_entry() { return reinterpret_cast<const void*>(&convert_kernel); }
const void* combine_entry() { return reinterpret_cast<const void*>(&combine_kernel); }
const void* bucket_entry() { return reinterpret_cast<const void*>(&bucket_kernel); }
const void* digest_entry() { return reinterpret_cast<const void*>(&digest_kernel); }

}  // namespace repliq::detail
