#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "core/backoff.hpp"
#include "core/thread_pool.hpp"

namespace repliq::detail {

/// Notices when no thread attends to a communicator any more.
///
/// While one thread waits for the GPU in cudaFree, cudaFreeHost or cudaHostUnregister, the driver
/// holds up every other that launches a kernel or makes, records or destroys an event. If that wait
/// is for an NCCL kernel that cannot end, the thread that would abort it may never get to do so.
class StallGuard {
 public:
  /// Once each silence has lasted for the patience, or for a second if `is_hopeless`, a thread of
  /// its own runs `on_silence`. Neither function may make a call that the driver holds up.
  StallGuard(std::function<bool()> is_hopeless, std::function<void()> on_silence);
  ~StallGuard();
  StallGuard(const StallGuard&) = delete;
  StallGuard& operator=(const StallGuard&) = delete;

  void note_attention() noexcept { was_attended_.store(true, std::memory_order_relaxed); }
  void set_patience(Clock::duration patience) noexcept { patience_ = patience; }

 private:
  void watch();

  std::function<bool()> is_hopeless_;
  std::function<void()> on_silence_;
  std::atomic<bool> was_attended_ = false;
  std::atomic<Clock::duration> patience_ = Clock::duration::max();
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool is_stopping_ = false;
  Task thread_{[this] { watch(); }};
};

}  // namespace repliq::detail
