#pragma once

#include <atomic>
#include <cstdint>

namespace repliq::detail {

/// A number from 1 for the calling thread. Unlike a thread's id, it is never given to another.
inline std::uint64_t thread_serial() noexcept {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t serial = ++threads;
  return serial;
}

}  // namespace repliq::detail
