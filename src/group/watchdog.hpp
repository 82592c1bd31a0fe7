#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device/event.hpp"
#include "group/transport.hpp"

namespace repliq::detail {

/// Keeps the deadline for GPU collectives that are still queued when their calls return.
///
/// A kernel that has ended proves nothing, since it also ends when another rank aborts NCCL. So the
/// ranks' watchdogs confirm each collective together, in a second sequence of calls on a thread of
/// their own. If one fails, the group fails, and NCCL is aborted so that no stream hangs.
class Watchdog {
 public:
  struct Collective {
    std::string description;
    /// The ends of the caller's work that it follows, to say whose stream is stuck.
    std::vector<Event> inputs;
    std::vector<Event> ends;
    GpuLinks::Turn turn;
    /// Runs on the watchdog's thread, once NCCL is aborted.
    std::function<void()> on_failure;
  };

  Watchdog(Group& group, GpuCollectives& gpus);
  ~Watchdog() { stop(); }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Every rank gives it the same collectives, in the same order. Where the endpoint cannot serve a
  /// second thread, this waits for the collective instead.
  void watch(Collective collective);
  /// Waits until all so far are confirmed. Throws, now and ever after, if one has failed.
  void synchronize();

  /// The group has failed, so whatever is not confirmed yet never will be.
  void give_up(const FatalError& cause) { calls_.fail_later(cause.code(), cause.what()); }
  /// Tells the watchdogs of the other ranks, whose callers may be waiting for their streams.
  void warn_others(const FatalError& cause);
  /// Gives up, and waits for its thread.
  void stop() noexcept;

 private:
  void confirm_all();
  void confirm(const Collective& collective);

  Group& group_;
  GpuCollectives& gpus_;
  Group calls_;
  std::mutex mutex_;
  std::condition_variable changed_;
  /// The thread runs for as long as there are any.
  std::deque<Collective> unconfirmed_;
  std::uint64_t confirmed_ = 0;
  std::optional<FatalError> failure_;
  std::shared_ptr<void> finalize_hook_;
  Task thread_{[this] { confirm_all(); }};
};

}  // namespace repliq::detail
