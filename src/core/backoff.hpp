#pragma once

#include <chrono>
#include <thread>

namespace repliq::detail {

using Clock = std::chrono::steady_clock;

inline double in_seconds(Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

/// Pauses a polling loop that has been idle for `idle`. A short wait stays responsive, and a long
/// one leaves the core to whichever rank is doing the work.
inline void back_off(Clock::duration idle) {
  using namespace std::chrono_literals;
  if (idle < 2ms) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(idle < 200ms ? 100us : 1000us);
  }
}

}  // namespace repliq::detail
