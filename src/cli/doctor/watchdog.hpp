#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>

#include <fmt/core.h>

namespace repliq::cli {

/// Ends the process with `message` if it lives for longer than `limit`. MPI's start-up and its
/// blocking calls have no deadline of their own, and a broken network is where they hang.
class Watchdog {
 public:
  Watchdog(std::chrono::milliseconds limit, std::string message)
      : thread_([limit, message = std::move(message)](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any().wait_for(lock, stop, limit, [] { return false; });
          if (stop.stop_requested()) return;
          fmt::print(stderr, "repliq: {}\n", message);
          std::_Exit(EXIT_FAILURE);
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace repliq::cli
