#pragma once

#include <chrono>
#include <functional>
#include <string>

#include <repliq/error.hpp>

#include "core/launch.hpp"
#include "net/deadline.hpp"

namespace repliq::detail {

/// The one deadline of a start-up over TCP, or of a regroup.
class StartClock {
 public:
  StartClock(const Launch& launch, const Options& options, const char* subject = "the start-up")
      : subject_(subject),
        limits_{launch.start_timeout, launch.stall_warning, "REPLIQ_START_TIMEOUT"},
        interrupt_(options.interrupt),
        log_(launch.rank, launch.log_level, options.logger),
        deadline_(log_, launch.rank, subject) {}

  /// Asks `done`, which should block for some milliseconds, until it says yes. Throws a FatalError
  /// at the deadline or at an interrupt. `awaited` completes "waiting for".
  void wait(FunctionRef<bool()> done, FunctionRef<std::string()> awaited) {
    while (!done()) {
      if (interrupt_ && interrupt_())
        throw FatalError(ErrorCode::interrupted, subject_ + " was interrupted");
      if (const auto error = deadline_.check(Clock::now() - start_, limits_, awaited))
        throw FatalError(ErrorCode::timeout, *error);
    }
    deadline_.note_progress();
  }

 private:
  std::string subject_;
  TimeLimits limits_;
  std::function<bool()> interrupt_;
  Log log_;
  Deadline deadline_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace repliq::detail
