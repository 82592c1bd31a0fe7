#pragma once

#include <atomic>
#include <map>

#include "comm/job.hpp"
#include "core/backoff.hpp"

namespace repliq::detail {

/// Spreads a job's failure between collective calls, which a lazy reader may never make. The
/// progress thread of each rank drives one.
class Vigil {
 public:
  explicit Vigil(Job& job) : job_(job), notices_(job.channel(), Tag::vigil) {}

  /// Makes the job fail if `rank` then stays silent for the timeout. Any thread may call it.
  void ask_after(int rank) noexcept {
    if (wanted_.load(std::memory_order_relaxed) != rank) wanted_ = rank;
  }
  /// Cheap enough for any loop.
  void step() noexcept;
  /// Tells the other ranks if the job has failed here, unless it has.
  void report_failure() noexcept;

 private:
  void listen();
  void count_silence(Clock::duration elapsed);

  Job& job_;
  Notices notices_;
  bool reported_ = false;
  Clock::time_point last_step_ = Clock::now();
  Clock::time_point last_question_ = last_step_;
  static constexpr int nobody = -1;
  std::atomic<int> wanted_ = nobody;
  /// For each rank that owes an answer.
  std::map<int, Clock::duration> silence_;
};

}  // namespace repliq::detail
