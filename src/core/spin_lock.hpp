#pragma once

#include <atomic>

#include "core/backoff.hpp"

namespace repliq::detail {

/// A mutex for sections that mostly last some nanoseconds. It costs one atomic exchange, where
/// std::mutex costs two, and a long wait sleeps.
class SpinLock {
 public:
  void lock() noexcept {
    if (locked_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      wait_and_lock();
  }
  void unlock() noexcept { locked_.store(false, std::memory_order_release); }

 private:
  void wait_and_lock() noexcept {
    const Clock::time_point start = Clock::now();
    while (locked_.load(std::memory_order_relaxed) ||
           locked_.exchange(true, std::memory_order_acquire)) {
      const Clock::duration waited = Clock::now() - start;
      if (waited > std::chrono::microseconds(1)) back_off(waited);
    }
  }

  std::atomic<bool> locked_ = false;
};

}  // namespace repliq::detail
