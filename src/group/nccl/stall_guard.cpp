#include "group/nccl/stall_guard.hpp"

#include <utility>

namespace repliq::detail {

StallGuard::StallGuard(std::function<bool()> is_hopeless, std::function<void()> on_silence)
    : is_hopeless_(std::move(is_hopeless)), on_silence_(std::move(on_silence)) {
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
  bool is_due = false;
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, tick, [&] { return is_stopping_; })) {
    if (was_attended_.exchange(false)) {
      silence = {};
      is_due = true;
    } else if (is_due && (silence += tick) >= std::chrono::seconds(1) &&
               (silence >= patience_.load() || is_hopeless_())) {
      is_due = false;
      on_silence_();
    }
  }
}

}  // namespace repliq::detail
