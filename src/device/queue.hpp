#pragma once

#include <cstdint>

#include <repliq/device.hpp>

namespace repliq::detail {

/// Where work goes: a stream, and the device that it belongs to.
struct Queue {
  Device device;
  Stream stream{};

  friend bool operator==(const Queue&, const Queue&) = default;
};

/// Whether it is cudaStreamPerThread, which means another stream on each thread.
inline bool is_per_thread(Stream stream) noexcept {
  return reinterpret_cast<std::uintptr_t>(stream.handle()) == 2;
}
/// Whether it is that, cudaStreamLegacy or the null stream, none of which can be destroyed.
inline bool is_built_in(Stream stream) noexcept {
  return reinterpret_cast<std::uintptr_t>(stream.handle()) <= 2;
}

/// A queue on which any thread can record the work of this one. The default stream comes after
/// every thread's own.
inline Queue for_any_thread(Queue queue) noexcept {
  return is_per_thread(queue.stream) ? Queue{queue.device} : queue;
}

}  // namespace repliq::detail
