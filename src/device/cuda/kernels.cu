#include "device/cuda/kernel_bodies.hpp"

namespace repliq::detail {

__global__ void gather_kernel(const __grid_constant__ GatherArgs args) {
  const std::int64_t block_threads = blockDim.x;
  gather_thread(args, blockIdx.x * block_threads + threadIdx.x, gridDim.x * block_threads);
}

__global__ void digest_kernel(const DigestArgs args) {
  constexpr unsigned warp_threads = 32;
  __shared__ std::uint64_t warp_sums[threads_per_block / warp_threads];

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

const void* gather_entry() { return reinterpret_cast<const void*>(&gather_kernel); }
const void* digest_entry() { return reinterpret_cast<const void*>(&digest_kernel); }

}  // namespace repliq::detail
