#pragma once

#include <cstdint>
#include <functional>
#include <map>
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
  Deadline(Job& job, std::string_view description, std::uint64_t call)
      : job_(job), description_(description), call_(call) {}

  /// This rank moved data.
  void note_work();
  /// A wait ended, so the others were there a moment ago.
  void restart();
  Clock::duration idle() const { return Clock::now() - last_sign_of_life_; }

  /// Answers other ranks' notices. Throws if one says that the job has failed.
  void serve();
  /// Logs a stall, again each time that it has doubled, and throws a FatalError once the time is
  /// up. `awaited` completes "waiting for".
  void enforce(FunctionRef<std::string()> awaited);

  /// For a call that goes on while its caller works: `owed` says what that has yet to do, such as
  /// "has not marked ...", or nothing. A rank that is stuck there still answers roll calls.
  void depend_on_caller(std::function<std::string()> owed) { owed_ = std::move(owed); }

  bool alarm_raised() const noexcept { return alarm_raised_; }

 private:
  std::vector<int> silent_for(Clock::duration time) const;
  std::string name_with_hosts(const std::vector<int>& ranks) const;
  std::string blame(const std::vector<int>& silent) const;

  Job& job_;
  std::string_view description_;
  std::uint64_t call_;
  Clock::time_point last_sign_of_life_ = Clock::now();
  std::optional<Clock::time_point> last_work_;
  /// Of those that have followed each other without a gap.
  Clock::time_point first_roll_call_{};
  Clock::time_point last_roll_call_{};
  /// For each rank, from the first roll call on.
  std::vector<Clock::time_point> last_answers_;
  std::function<std::string()> owed_ = [] { return std::string(); };
  /// What each rank said of its caller, in its last answer.
  std::map<int, std::string> debts_;
  bool alarm_raised_ = false;
  /// How long the stall had lasted when it was last logged, or zero.
  Clock::duration last_warning_{};
  Clock::time_point stall_start_{};
  LogLevel warning_level_ = LogLevel::warn;
};

}  // namespace repliq::detail
