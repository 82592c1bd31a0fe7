#pragma once

#include <string_view>

#include <cuda_runtime_api.h>

#include "core/unique_handle.hpp"

namespace repliq::detail {

/// Throws an Error that names `call`. It clears CUDA's last error, which the application would
/// otherwise take for its own.
void check(cudaError_t status, std::string_view call);

/// For a status that is handled, or that a destructor can do nothing about.
inline bool succeeded(cudaError_t status) noexcept {
  if (status != cudaSuccess) static_cast<void>(cudaGetLastError());
  return status == cudaSuccess;
}

/// True once exit has begun to take the CUDA runtime apart, when even a query can crash.
bool cuda_is_unloading() noexcept;
/// Starts watching for that. Call it after the runtime has started, so as to hear of exit first.
void watch_for_unloading();

/// Goes back to a GPU that cudaGetDevice reported. A thread that never chose one reports GPU 0, and
/// cudaSetDevice would then put a context of some hundred MiB on another rank's GPU.
cudaError_t return_to_gpu(int ordinal) noexcept;

/// Gives a thread of the library's own its GPU, if CUDA still can.
inline void adopt_gpu(int ordinal) noexcept { succeeded(cudaSetDevice(ordinal)); }

/// Makes a GPU the thread's current one until the scope ends. Meanwhile its queries, allocations
/// and frees do not invalidate a graph capture on another stream, as by default they would.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal);
  ~CurrentGpu();
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;

 private:
  int previous_ = 0;
  int chosen_;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

template <auto destroy, class Handle>
void release_cuda(Handle handle) noexcept {
  if (!cuda_is_unloading()) succeeded(destroy(handle));
}

using StreamHandle = UniqueHandle<cudaStream_t, release_cuda<cudaStreamDestroy, cudaStream_t>>;
using EventHandle = UniqueHandle<cudaEvent_t, release_cuda<cudaEventDestroy, cudaEvent_t>>;

}  // namespace repliq::detail
