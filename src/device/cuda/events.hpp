#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/function_ref.hpp"
#include "device/cuda/runtime.hpp"
#include "device/event.hpp"

namespace repliq::detail {

/// One GPU's spare events. The driver holds up cudaEventDestroy while another thread waits in a
/// free, so with these, dropping an event never keeps an error from its caller.
class EventPool {
 public:
  explicit EventPool(int ordinal) : ordinal_(ordinal) {}

  int ordinal() const noexcept { return ordinal_; }
  /// The GPU must be current.
  EventHandle take();
  void give_back(EventHandle event) noexcept;

 private:
  int ordinal_;
  std::mutex mutex_;
  std::vector<EventHandle> spares_;
};

/// Recorded once in its life, so every holder waits for the same work.
class CudaEvent final : public Completion {
 public:
  /// `record` is called with the GPU current.
  CudaEvent(std::shared_ptr<EventPool> pool, FunctionRef<void(cudaEvent_t)> record);
  ~CudaEvent() override { pool_->give_back(std::move(handle_)); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  bool done() const override;
  void wait() const override;

  bool known_done() const { return done_.load(std::memory_order_acquire); }
  cudaEvent_t handle() const { return handle_.get(); }

 private:
  std::shared_ptr<EventPool> pool_;
  EventHandle handle_;
  mutable std::atomic<bool> done_ = false;
};

}  // namespace repliq::detail
