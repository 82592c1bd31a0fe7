#include "memory/reclaim_schedule.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/units.hpp"

namespace repliq::detail {

ReclaimSchedule::ReclaimSchedule(const ReclaimPolicy& policy, Log log,
                                 std::function<void()> reclaim)
    : log_(std::move(log)), reclaim_(std::move(reclaim)) {
  set_policy(policy);
}

ReclaimPolicy ReclaimSchedule::policy() const {
  const std::lock_guard lock(mutex_);
  return policy_;
}

void ReclaimSchedule::set_policy(const ReclaimPolicy& policy) {
  if (policy.window.count() < 0 || policy.period.count() < 0) {
    reject("the reclaim window and period cannot be negative");
  }
  std::jthread thread;
  if (policy.period.count() > 0) {
    thread = std::jthread([this, period = std::min(policy.period, longest_duration)](
                              const std::stop_token& stop) { run_periodically(stop, period); });
  }
  const std::lock_guard lock(mutex_);
  policy_ = policy;
  periodic_.swap(thread);  // The old one is joined after the lock has gone.
}

void ReclaimSchedule::reclaim_now() {
  reclaim_();
  const std::lock_guard lock(mutex_);
  last_reclaim_ = Clock::now();
}

bool ReclaimSchedule::end_loop() {
  constexpr std::size_t loops_remembered = 100;
  std::unique_lock lock(mutex_);
  const Clock::time_point now = loop_ends_.emplace_back(Clock::now());
  if (loop_ends_.size() > loops_remembered) loop_ends_.pop_front();
  ++loops_;
  const bool due = policy_.every > 0 && loops_ % policy_.every == 0 &&
                   now - last_reclaim_ > std::min(policy_.window, longest_duration);
  lock.unlock();
  if (due) reclaim_now();
  return due;
}

Clock::duration ReclaimSchedule::average_loop_time() const {
  const std::lock_guard lock(mutex_);
  if (loop_ends_.size() < 2) return {};
  return (loop_ends_.back() - loop_ends_.front()) / (std::ssize(loop_ends_) - 1);
}

void ReclaimSchedule::run_periodically(const std::stop_token& stop,
                                       std::chrono::milliseconds period) {
  std::mutex unshared;
  std::condition_variable_any stopped;
  std::unique_lock lock(unshared);
  try {
    while (!stopped.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
      reclaim_now();
    }
  } catch (const std::exception& error) {
    log_.error(std::string("periodic reclaim has stopped: ") + error.what());
  }
}

}  // namespace repliq::detail
