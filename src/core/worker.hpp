#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace repliq::detail {

/// A thread that runs one task each time it is asked, and sleeps in between.
class Worker {
 public:
  /// `task` must not throw.
  explicit Worker(std::function<void()> task)
      : thread_([this, task = std::move(task)](const std::stop_token& stop) {
          std::unique_lock lock(mutex_);
          while (changed_.wait(lock, stop, [&] { return busy_; })) {
            lock.unlock();
            task();
            lock.lock();
            busy_ = false;
            changed_.notify_all();
          }
        }) {}

  void start() {
    const std::lock_guard lock(mutex_);
    busy_ = true;
    changed_.notify_all();
  }
  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !busy_; });
  }
  bool wait_for(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, time, [&] { return !busy_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any changed_;
  bool busy_ = false;
  std::jthread thread_;
};

}  // namespace repliq::detail
