#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "core/backoff.hpp"
#include "core/thread_pool.hpp"
#include "group/group.hpp"

namespace repliq::detail {

/// Notices when no thread attends to a communicator any more.
///
/// While one thread waits for the GPU in cudaFree, cudaFreeHost or cudaHostUnregister, the driver
/// holds up every other that launches a kernel or makes, records or destroys an event. If that wait
/// is for an NCCL kernel that cannot end, the thread that would abort it may never get to do so.
class StallGuard {
 public:
  /// A thread of its own runs `on_silence` once nobody has polled the communicator or the group for
  /// the patience, or for a second in a group that has failed. That must make no call which the
  /// driver holds up.
  StallGuard(const Group& group, std::function<void()> on_silence);
  ~StallGuard();
  StallGuard(const StallGuard&) = delete;
  StallGuard& operator=(const StallGuard&) = delete;

  void note_poll() noexcept { polls_.fetch_add(1, std::memory_order_relaxed); }
  void set_patience(Clock::duration patience) noexcept { patience_ = patience; }

 private:
  void watch();

  const Group& group_;
  std::function<void()> on_silence_;
  std::atomic<std::uint64_t> polls_ = 0;
  std::atomic<Clock::duration> patience_ = Clock::duration::max();
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool is_stopping_ = false;
  Task thread_{[this] { watch(); }};
};

}  // namespace repliq::detail
