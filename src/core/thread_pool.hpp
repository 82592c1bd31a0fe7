#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <utility>

#include "core/forks.hpp"

namespace repliq::detail {

/// Work that runs on one of the process's pooled threads each time that it is started.
///
/// A task never queues behind another: it takes an idle thread, or else the pool grows. So tasks
/// may wait for each other, and a call that is repeated starts no thread after its first time.
class Task {
 public:
  explicit Task(std::function<void()> work) : work_(std::move(work)) {}
  ~Task() { wait(); }
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;

  /// The task must not be running. Throws if it needs a new thread, and the system has none.
  void start();
  /// In the child of a fork, which does not have the task's thread, this returns at once.
  void wait() const noexcept;
  /// Says whether the task has finished.
  bool wait_for(std::chrono::milliseconds time) const noexcept;
  bool finished() const noexcept { return wait_for({}); }
  /// What the work threw in its last run, or null. The task must have finished.
  const std::exception_ptr& error() const noexcept { return error_; }
  void throw_if_failed() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  friend class ThreadPool;

  std::function<void()> work_;
  std::exception_ptr error_;
  bool running_ = false;
  HomeProcess home_;
};

/// Runs `work` on `count` pooled threads at once, or on as many as the system has.
inline std::deque<Task> start_helpers(std::size_t count, const std::function<void()>& work) {
  std::deque<Task> helpers;
  std::size_t started = 0;
  try {
    for (; started < count; ++started) helpers.emplace_back(work).start();
  } catch (const std::exception&) {
    if (helpers.size() > started) helpers.pop_back();
  }
  return helpers;
}

}  // namespace repliq::detail
