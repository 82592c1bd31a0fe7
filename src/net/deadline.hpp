#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "core/backoff.hpp"
#include "core/function_ref.hpp"
#include "core/log.hpp"

namespace repliq::detail {

struct TimeLimits {
  std::chrono::milliseconds timeout;
  std::chrono::milliseconds stall_warning;
  /// The variable that sets the timeout, for messages.
  std::string_view variable = "REPLIQ_TIMEOUT";
};

/// Judges one wait on other ranks by how long it has stood still, which the caller measures. It
/// logs a stall, again each time that the stall has doubled, and words the error at the timeout.
class Deadline {
 public:
  /// `action`, such as "a fetch", is the subject of the messages, and must outlive the deadline.
  Deadline(const Log& log, int rank, std::string_view action)
      : log_(log), rank_(rank), action_(action) {}

  /// Whether check would log or fail.
  bool is_due(Clock::duration stall, const TimeLimits& limits) const;
  /// Returns the message of the error once the time is up. `awaited` completes "waiting for", and
  /// says whose fault it is.
  [[nodiscard]] std::optional<std::string> check(Clock::duration stall, const TimeLimits& limits,
                                                 FunctionRef<std::string()> awaited,
                                                 LogLevel level = LogLevel::warn);
  /// The wait has moved on. If a stall was logged, so is its end.
  void note_progress();

 private:
  const Log& log_;
  int rank_;
  std::string_view action_;
  /// How long the stall had lasted when it was last logged, or zero.
  Clock::duration last_warning_{};
  Clock::time_point stall_start_{};
  LogLevel level_ = LogLevel::warn;
};

}  // namespace repliq::detail
