#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/backoff.hpp"
#include "group/group.hpp"

namespace repliq::detail {

/// Measures for how long no rank has moved data in one collective call, for the call's deadline.
///
/// A long wait holds a roll call now and then, which ranks answer whenever they next wait or work.
/// An answer says when that rank last moved data, and the ranks that give none are the missing
/// ones.
class RollCall {
 public:
  RollCall(Group& group, std::string_view description, std::uint64_t call)
      : group_(group), call_(call), deadline_(group.log(), group.rank(), description) {}

  /// This rank moved data.
  void note_work();
  /// A wait ended, so the others were there a moment ago.
  void restart();
  Clock::duration idle() const { return Clock::now() - last_sign_of_life_; }

  /// Answers other ranks' notices. Throws if one says that the group has failed.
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

  Group& group_;
  std::uint64_t call_;
  Deadline deadline_;
  Clock::time_point last_sign_of_life_ = Clock::now();
  std::optional<Clock::time_point> last_work_;
  /// The first and the last of the roll calls that have followed each other without a gap.
  Clock::time_point first_roll_call_{};
  Clock::time_point last_roll_call_{};
  /// When each rank last answered. Empty before the first roll call.
  std::vector<Clock::time_point> last_answers_;
  std::function<std::string()> owed_ = [] { return std::string(); };
  /// What each rank said of its caller, in its last answer.
  std::map<int, std::string> debts_;
  bool alarm_raised_ = false;
};

}  // namespace repliq::detail
