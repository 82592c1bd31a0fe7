#include "device/cuda/events.hpp"

#include <utility>

namespace repliq::detail {

EventHandle EventPool::take() {
  if (const std::lock_guard lock(mutex_); !spares_.empty()) {
    EventHandle spare = std::move(spares_.back());
    spares_.pop_back();
    return spare;
  }
  cudaEvent_t created = nullptr;
  check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "cudaEventCreate");
  return {created, {ordinal_}};
}

void EventPool::give_back(EventHandle event) noexcept try {
  const std::lock_guard lock(mutex_);
  spares_.push_back(std::move(event));
} catch (const std::bad_alloc&) {
  // The event is destroyed instead.
}

CudaEvent::CudaEvent(std::shared_ptr<EventPool> pool, FunctionRef<void(cudaEvent_t)> record)
    : pool_(std::move(pool)) {
  const CurrentGpu gpu(pool_->ordinal());
  handle_ = pool_->take();
  record(handle_.get());
}

bool CudaEvent::done() const {
  if (known_done()) return true;
  if (cuda_is_unloading()) return false;
  const CurrentGpu gpu(pool_->ordinal());
  if (!has_finished(cudaEventQuery(handle_.get()), "cudaEventQuery")) return false;
  done_.store(true, std::memory_order_release);
  return true;
}

void CudaEvent::wait() const {
  if (known_done() || cuda_is_unloading()) return;
  const CurrentGpu gpu(pool_->ordinal());
  check(cudaEventSynchronize(handle_.get()), "cudaEventSynchronize");
  done_.store(true, std::memory_order_release);
}

}  // namespace repliq::detail
