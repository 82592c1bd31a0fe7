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
/// A long wait holds a roll call now and then, which ranks answer whenever they next wait or work.
/// An answer says when that rank last moved data, and the ranks that give none are the missing
/// ones.
class Deadline {
 public:
  Deadline(Job& job, std::uint64_t call) : job_(job), call_(call) {}

  /// This rank moved data.
  void note_work();
  /// A wait ended, so the others were there a moment ago.
  void restart() { last_sign_of_life_ = Clock::now(); }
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
  Clock::time_point last_roll_call_{};
  /// For each rank, from the first roll call on.
  std::vector<Clock::time_point> last_answers_;
  bool alarm_raised_ = false;
};

}  // namespace repliq::detail
