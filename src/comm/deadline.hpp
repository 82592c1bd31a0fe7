#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/job.hpp"
#include "core/backoff.hpp"

namespace repliq::detail {

/// The clock of one collective call. It runs out when no rank has moved data for the job's timeout.
///
/// Shortly before then it holds a roll call, which ranks answer from their own waits. The silent
/// ones are the missing ones. If all answer and one is still moving data, the call is merely long.
class Deadline {
 public:
  Deadline(Job& job, std::uint64_t call) : job_(job), call_(call) {}

  /// This rank moved data.
  void note_work();
  /// A wait ended, so the others were there a moment ago.
  void restart();
  Clock::duration idle() const { return Clock::now() - last_sign_of_life_; }

  /// Answers other ranks' notices. Throws if one says that the job has failed.
  void serve();
  /// Throws a FatalError once the time is up. `wait` completes "while waiting for".
  void enforce(std::string_view description, std::string_view wait);

  bool alarm_raised() const noexcept { return alarm_raised_; }

 private:
  std::string name_silent_ranks() const;

  Job& job_;
  std::uint64_t call_;
  Clock::time_point last_sign_of_life_ = Clock::now();
  std::optional<Clock::time_point> last_work_;
  std::optional<Clock::time_point> last_work_elsewhere_;
  std::optional<Clock::time_point> roll_call_start_;
  std::vector<bool> present_;
  bool alarm_raised_ = false;
};

}  // namespace repliq::detail
