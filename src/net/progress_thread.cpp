#include "net/progress_thread.hpp"

#include <algorithm>
#include <utility>

#include <pthread.h>

#include "core/backoff.hpp"

namespace repliq::detail {

using namespace std::chrono_literals;

ProgressThread::ProgressThread(Endpoint& endpoint, std::function<bool()> step)
    : endpoint_(endpoint),
      step_(std::move(step)),
      finalize_hook_(endpoint.before_finalize([this] { stop(); })) {
  thread_ = std::thread([this] { run(); });
  pthread_setname_np(thread_.native_handle(), "repliq-progress");
}

void ProgressThread::wake() {
  const std::lock_guard lock(mutex_);
  awake_ = true;
  woken_.notify_one();
}

void ProgressThread::stop() noexcept {
  std::unique_lock lock(mutex_);
  awake_ = stopping_ = true;
  woken_.notify_one();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

/// A lock that a step holds would stay locked in the child. The wait has a limit, as a step may
/// itself be waiting for the thread that forks, say to log through Python.
void ProgressThread::pause_for_fork() {
  forking_ = true;
  for (const Clock::time_point start = Clock::now(); stepping_ && Clock::now() - start < 2s;)
    back_off(Clock::now() - start);
}

void ProgressThread::run() {
  std::uint64_t progress = 0;
  for (Clock::time_point last_work = Clock::now();;) {
    stepping_ = true;
    const bool has_worked = !forking_ && step_();
    if (has_worked) last_work = Clock::now();
    stepping_ = false;
    const Clock::duration idle = Clock::now() - last_work;
    const auto nap = std::max(std::exchange(nap_, {}), idle < 1ms     ? 0us
                                                       : idle < 100ms ? 100us
                                                                      : 3000us);
    const bool sleeps = !has_worked && nap > 0us;
    if (!sleeps) endpoint_.pause(idle, progress);
    std::unique_lock lock(mutex_);
    if (sleeps) woken_.wait_for(lock, nap, [&] { return awake_; });
    if (stopping_) return;
    if (std::exchange(awake_, false)) last_work = Clock::now();
  }
}

}  // namespace repliq::detail
