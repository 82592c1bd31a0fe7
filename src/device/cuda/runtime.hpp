#pragma once

#include <exception>
#include <memory>
#include <string_view>
#include <utility>

#include <cuda_runtime_api.h>

namespace repliq::detail {

/// Throws an Error that names `call`. It clears CUDA's last error, which the application would
/// otherwise take for its own.
void check(cudaError_t status, std::string_view call);

/// For a status that is handled, or that a destructor can do nothing about.
inline bool succeeded(cudaError_t status) noexcept {
  if (status != cudaSuccess) static_cast<void>(cudaGetLastError());
  return status == cudaSuccess;
}

/// For the status of a query, which throws as `check` does.
inline bool has_finished(cudaError_t status, std::string_view query) {
  // That status is never stored, so clearing the last error would lose the application's own.
  if (status == cudaErrorNotReady) return false;
  check(status, query);
  return true;
}

/// True once exit has begun to take the CUDA runtime apart, when even a query can crash.
bool cuda_is_unloading() noexcept;
/// Starts watching for that. Call it after the runtime has started, so as to hear of exit first.
void watch_for_unloading();

/// Goes back to a GPU that cudaGetDevice reported. A thread that never chose one reports GPU 0, and
/// cudaSetDevice would then put a context of some hundred MiB on another rank's GPU.
cudaError_t return_to_gpu(int ordinal) noexcept;

/// Gives a thread of the library's own its GPU, if CUDA still can. Its frees then do not spoil a
/// graph that the application is capturing, as by default they would.
void adopt_gpu(int ordinal) noexcept;

std::pair<std::size_t, std::size_t> free_and_total_bytes(int ordinal);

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

/// Destroys a handle with its own GPU current, or CUDA would make a context on another.
template <auto destroy>
struct ReleaseOnGpu {
  int ordinal = 0;

  template <class Handle>
  void operator()(Handle handle) const noexcept try {
    if (cuda_is_unloading()) return;
    const CurrentGpu gpu(ordinal);
    succeeded(destroy(handle));
  } catch (const std::exception&) {
    // The GPU has failed, and its handles go with the process.
  }
};

using StreamHandle = std::unique_ptr<CUstream_st, ReleaseOnGpu<cudaStreamDestroy>>;
using EventHandle = std::unique_ptr<CUevent_st, ReleaseOnGpu<cudaEventDestroy>>;

}  // namespace repliq::detail
