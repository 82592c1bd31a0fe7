#include <cub/util_allocator.cuh>
#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <repliq/repliq.hpp>

#include "churn.hpp"

namespace bench {
namespace {

void require_cuda(cudaError_t status) {
  if (status != cudaSuccess) require(false, cudaGetErrorString(status));
}

void allocate_and_free() {
  const repliq::Context context({.devices = "cuda:0"});
  const repliq::DeviceScope scope(context, context.device(0));
  cudaStream_t stream = nullptr;
  require_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

  // Neither baseline may give memory back, as both would by default.
  cudaMemPool_t pool = nullptr;
  std::uint64_t never = UINT64_MAX;
  require_cuda(cudaDeviceGetDefaultMemPool(&pool, 0));
  require_cuda(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &never));
  cub::CachingDeviceAllocator cub(/*bin_growth=*/2, /*min_bin=*/8, /*max_bin=*/26);

  const repliq::Allocator allocator = context.memory().allocator(context.device(0));
  const auto from_pool = [&](std::size_t bytes) {
    void* block = nullptr;
    require_cuda(cudaMallocAsync(&block, bytes, stream));
    return block;
  };
  const auto from_cub = [&](std::size_t bytes) {
    void* block = nullptr;
    require_cuda(cub.DeviceAllocate(0, &block, bytes, stream));
    return block;
  };
  const Churn churn(256, check_only() ? 200 : 20'000, 256, check_only() ? 1 << 16 : 64 << 20);
  const auto times = nanoseconds_each(
      churn.steps(),
      {churn.with(
           "repliq", [&](std::size_t bytes) { return allocator.allocate(bytes, stream); },
           [&](void* block) { allocator.deallocate(block); }),
       churn.with("pool", from_pool,
                  [&](void* block) { require_cuda(cudaFreeAsync(block, stream)); }),
       churn.with("cub", from_cub, [&](void* block) { require_cuda(cub.DeviceFree(0, block)); })});
  report({"alloc.gpu", times[0], times[1], "cudaMallocAsync", "ns",
          fmt::format("cub::CachingDeviceAllocator {:.4g} ns", times[2])});
  require_cuda(cudaStreamSynchronize(stream));
  require_cuda(cudaStreamDestroy(stream));
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_case(argc, argv, {{"allocate", bench::allocate_and_free}});
}
