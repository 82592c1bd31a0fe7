#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "core/forks.hpp"
#include "net/endpoint.hpp"

namespace repliq::detail {

/// Calls `step` over and over, which says whether it did anything. MPI has nothing to sleep on, so
/// it polls: at once while there is work, and less often the longer there has been none.
class ProgressThread {
 public:
  ProgressThread(Endpoint& endpoint, std::function<bool()> step);
  ~ProgressThread() { stop(); }
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;

  /// Makes the next step come now. Any thread may call it.
  void wake();
  /// For a step to call: unless it has done something, the next comes only after that time.
  void nap(std::chrono::microseconds time) noexcept { nap_ = time; }
  /// Waits for the step in progress, and runs no more. MPI_Finalize does this too.
  void stop() noexcept;

 private:
  void run();
  void pause_for_fork();

  Endpoint& endpoint_;
  std::function<bool()> step_;
  std::mutex mutex_;
  std::condition_variable woken_;
  bool awake_ = false;
  bool stopping_ = false;
  std::chrono::microseconds nap_{};
  std::shared_ptr<void> finalize_hook_;
  std::atomic<bool> forking_ = false;
  std::atomic<bool> stepping_ = false;
  std::thread thread_;
  ForkHook between_steps_{
      {.before = [this] { pause_for_fork(); }, .in_parent = [this] { forking_ = false; }}};
};

}  // namespace repliq::detail
