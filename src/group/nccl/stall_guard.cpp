#include "group/nccl/stall_guard.hpp"

#include <utility>

namespace repliq::detail {

StallGuard::StallGuard(const Group& group, std::function<void()> on_silence)
    : group_(group), on_silence_(std::move(on_silence)) {
  thread_.start();
}

StallGuard::~StallGuard() {
  const std::lock_guard lock(mutex_);
  is_stopping_ = true;
  stopped_.notify_one();
}

void StallGuard::watch() {
  // Time is counted in ticks, so that none passes while the whole process is stopped.
  constexpr std::chrono::milliseconds tick(250);
  Clock::duration silence{};
  std::uint64_t seen = 0;
  bool is_due = false;
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, tick, [&] { return is_stopping_; })) {
    if (const std::uint64_t polls = polls_ + group_.polls(); std::exchange(seen, polls) != polls) {
      silence = {};
      is_due = true;
    } else if (is_due && (silence += tick) >= std::chrono::seconds(1) &&
               (silence >= patience_.load() || group_.failed() || group_.endpoint().lost_peer())) {
      is_due = false;
      on_silence_();
    }
  }
}

}  // namespace repliq::detail
