#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include <cuda_runtime_api.h>

#include "support/job.hpp"

#define EXPECT_CUDA(call) EXPECT_EQ((call), cudaSuccess)

namespace repliq::test {

/// An application's own stream, which a test can stop.
class UserStream {
 public:
  UserStream(const Context& context, Device device) {
    const DeviceScope scope(context, device);
    EXPECT_CUDA(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking));
  }
  ~UserStream() {
    finish();
    EXPECT_CUDA(cudaStreamDestroy(handle_));
  }
  UserStream(const UserStream&) = delete;
  UserStream& operator=(const UserStream&) = delete;

  cudaStream_t get() const { return handle_; }

  /// Work queued from now on waits for finish, or for `longest`.
  void stall(std::chrono::milliseconds longest = std::chrono::seconds(10)) {
    resume_in(longest);
    EXPECT_CUDA(cudaLaunchHostFunc(handle_, wait_for_resumption, this));
  }
  void resume_in(std::chrono::milliseconds time) {
    resume_at_ = std::chrono::steady_clock::now() + time;
  }
  bool stalled() const { return std::chrono::steady_clock::now() < resume_at_.load(); }
  void finish() {
    resume_at_ = std::chrono::steady_clock::now();
    EXPECT_CUDA(cudaStreamSynchronize(handle_));
  }

  void fill(const Array& target, int byte) {
    EXPECT_CUDA(cudaMemsetAsync(target.mutable_data(), byte, target.bytes(), handle_));
  }
  void copy(const Array& target, const Array& source) {
    EXPECT_CUDA(cudaMemcpyAsync(target.mutable_data(), source.data(), source.bytes(),
                                cudaMemcpyDeviceToDevice, handle_));
  }

 private:
  static void wait_for_resumption(void* self) {
    while (static_cast<UserStream*>(self)->stalled()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  cudaStream_t handle_ = nullptr;
  std::atomic<std::chrono::steady_clock::time_point> resume_at_;
};

class GpuTest : public JobTest {
 protected:
  static constexpr std::int64_t size = 300'000;

  /// Memory that is ready for any stream.
  Array buffer(Device device) {
    Array array = context.memory().allocate(DType::u8, {size}, device);
    const DeviceScope scope(context, device);
    EXPECT_CUDA(cudaStreamSynchronize(nullptr));
    return array;
  }

  /// Leaves memory in every cache. A driver allocation may wait for a stalled stream.
  void warm_caches() {
    for (const Device device : context.devices()) {
      context.memory().allocate(DType::u8, {16 * mebibyte}, device);
    }
    read_back(context, on(context.device(0), Bytes(4 * mebibyte)));
  }
};

}  // namespace repliq::test
