#pragma once

#include <atomic>

#include <pthread.h>

namespace repliq::detail {

/// Changes in the child of a fork. Unlike getpid, it is no system call.
inline unsigned fork_generation() noexcept {
  static std::atomic<unsigned> generation = 0;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation.load(std::memory_order_relaxed);
}

}  // namespace repliq::detail
