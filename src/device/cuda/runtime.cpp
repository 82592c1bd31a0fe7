#include "device/cuda/runtime.hpp"

#include <atomic>
#include <cstdlib>

#include "core/fail.hpp"
#include "device/cuda/driver.hpp"

namespace repliq::detail {
namespace {

std::atomic<bool> unloading = false;

}  // namespace

void check(cudaError_t status, std::string_view call) {
  if (succeeded(status)) return;
  fail(ErrorCode::device, "{} failed: {} (CUDA error {})", call, cudaGetErrorString(status),
       static_cast<int>(status));
}

bool cuda_is_unloading() noexcept { return unloading.load(std::memory_order_relaxed); }

void watch_for_unloading() {
  [[maybe_unused]] static const int registered = std::atexit([] { unloading = true; });
}

cudaError_t return_to_gpu(int ordinal) noexcept {
  unsigned flags = 0;
  int has_context = 1;
  if (const Driver* api = driver()) {
    api->context_state(ordinal, &flags, &has_context);
    if (has_context == 0) api->set_context(nullptr);
  }
  return has_context != 0 ? cudaSetDevice(ordinal) : cudaSuccess;
}

void adopt_gpu(int ordinal) noexcept {
  succeeded(cudaSetDevice(ordinal));
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  succeeded(cudaThreadExchangeStreamCaptureMode(&mode));
}

std::pair<std::size_t, std::size_t> free_and_total_bytes(int ordinal) {
  const CurrentGpu gpu(ordinal);
  std::pair<std::size_t, std::size_t> bytes;
  check(cudaMemGetInfo(&bytes.first, &bytes.second), "cudaMemGetInfo");
  return bytes;
}

CurrentGpu::CurrentGpu(int ordinal) : chosen_(ordinal) {
  check(cudaGetDevice(&previous_), "cudaGetDevice");
  check(cudaSetDevice(ordinal), "cudaSetDevice");
  succeeded(cudaThreadExchangeStreamCaptureMode(&capture_mode_));
}

CurrentGpu::~CurrentGpu() {
  succeeded(cudaThreadExchangeStreamCaptureMode(&capture_mode_));
  if (previous_ != chosen_) succeeded(return_to_gpu(previous_));
}

}  // namespace repliq::detail
