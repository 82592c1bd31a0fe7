#include "net/deadline.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace repliq::detail {

bool Deadline::is_due(Clock::duration stall, const TimeLimits& limits) const {
  return stall >= limits.timeout ||
         stall >= std::max<Clock::duration>(limits.stall_warning, 2 * last_warning_);
}

std::optional<std::string> Deadline::check(Clock::duration stall, const TimeLimits& limits,
                                           FunctionRef<std::string()> awaited, LogLevel level) {
  if (stall >= limits.timeout) {
    return fmt::format("{} timed out after {} s ({}) while rank {} was waiting for {}", action_,
                       in_seconds(limits.timeout), limits.variable, rank_, awaited());
  }
  if (is_due(stall, limits)) {
    if (last_warning_.count() == 0) stall_start_ = Clock::now() - stall;
    last_warning_ = stall;
    level_ = level;
    log_.write(level, fmt::format("{} has waited {:.1f} s for {}; it fails at {} s", action_,
                                  in_seconds(stall), awaited(), in_seconds(limits.timeout)));
  }
  return std::nullopt;
}

void Deadline::note_progress() {
  if (last_warning_.count() == 0) return;
  last_warning_ = {};
  log_.write(level_, fmt::format("{} went on after {:.1f} s", action_,
                                 in_seconds(Clock::now() - stall_start_)));
}

}  // namespace repliq::detail
