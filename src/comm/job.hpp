#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include <repliq/error.hpp>

#include "comm/channel.hpp"
#include "comm/notices.hpp"
#include "core/log.hpp"
#include "core/settings.hpp"

namespace repliq::detail {

class Call;

/// The ranks of a context, and the one sequence of collective calls that they make together.
class Job {
 public:
  explicit Job(MPI_Comm parent) : channel_(parent), notices_(channel_), log_(channel_.rank()) {}

  const Channel& channel() const noexcept { return channel_; }
  Log& log() noexcept { return log_; }
  void set_timeout(std::chrono::milliseconds timeout) noexcept { timeout_ = timeout; }
  std::chrono::milliseconds timeout() const noexcept { return timeout_; }
  bool failed() const noexcept { return failed_; }

  /// Runs one collective call, whose `description` every rank must word alike. An AgreedError
  /// passes through. Anything else that escapes `body` has left the ranks out of step, and so
  /// becomes a FatalError for all of them.
  void run(std::string description, const std::function<void(Call&)>& body);

  /// Waits until every rank is closing, for no longer than `patience`, and then runs `last_step`.
  /// Ranks that make other calls meanwhile get an AgreedError. Says whether all went well.
  bool close(std::chrono::milliseconds patience,
             const std::function<void(Call&)>& last_step) noexcept;

 private:
  friend class Call;
  friend class Deadline;

  /// Ends the job, and tells the other ranks why unless they told us.
  FatalError fail(ErrorCode code, const std::string& message, bool tell_others = true);

  Channel channel_;
  Notices notices_;
  Log log_;
  std::chrono::milliseconds timeout_ = Settings{}.timeout;
  std::recursive_mutex mutex_;
  bool in_call_ = false;
  std::uint64_t calls_ = 0;
  std::optional<FatalError> failure_;
  std::atomic<bool> failed_ = false;
  bool closed_ = false;
};

}  // namespace repliq::detail
