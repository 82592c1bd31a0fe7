#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include <repliq/memory.hpp>

#include "core/backoff.hpp"
#include "core/log.hpp"

namespace repliq::detail {

/// Runs `reclaim` when a ReclaimPolicy says so. Thread-safe.
class ReclaimSchedule {
 public:
  ReclaimSchedule(const ReclaimPolicy& policy, Log log, std::function<void()> reclaim);

  ReclaimPolicy policy() const;
  void set_policy(const ReclaimPolicy& policy);

  void reclaim_now();
  /// Notes one pass of the user's loop, and says whether that made it reclaim.
  bool end_loop();
  Clock::duration average_loop_time() const;

 private:
  void run_periodically(const std::stop_token& stop, std::chrono::milliseconds period);

  const Log log_;
  const std::function<void()> reclaim_;
  mutable std::mutex mutex_;
  ReclaimPolicy policy_;
  Clock::time_point last_reclaim_ = Clock::now();
  std::uint64_t loops_ = 0;
  std::deque<Clock::time_point> loop_ends_;
  std::jthread periodic_;
};

}  // namespace repliq::detail
