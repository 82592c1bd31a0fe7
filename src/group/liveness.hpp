#pragma once

#include <atomic>
#include <map>

#include "core/backoff.hpp"
#include "group/group.hpp"

namespace repliq::detail {

/// Spreads a group's failure between collective calls, which a lazy reader may never make, and
/// notices a writer that has frozen. The progress thread of each rank drives one.
class LivenessMonitor {
 public:
  explicit LivenessMonitor(Group& group)
      : group_(group), notices_(group.endpoint(), Tag::liveness) {}

  /// Makes the group fail if `rank` then stays silent for the timeout. Any thread may call it.
  void ask_after(int rank) noexcept {
    if (wanted_.load(std::memory_order_relaxed) != rank) wanted_ = rank;
  }
  /// Cheap enough for any loop.
  void step() noexcept;
  /// If the group has failed on this rank, tells the others so, once.
  void report_failure() noexcept;

 private:
  /// A roll call that has had no answer yet.
  struct Question {
    Deadline deadline;
    Clock::duration silence{};
  };
  static constexpr int nobody = -1;

  void listen();
  void count_silence(Clock::duration elapsed);

  Group& group_;
  Mailbox notices_;
  bool reported_ = false;
  Clock::time_point last_step_ = Clock::now();
  Clock::time_point last_question_ = last_step_;
  std::atomic<int> wanted_ = nobody;
  std::map<int, Question> questions_;
};

}  // namespace repliq::detail
