#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace repliq {

enum class LogLevel : std::uint8_t { debug, info, warn, error, off };

struct LogLine {
  LogLevel level;
  int rank;
  /// The device that it is about, or else all of the rank's, such as "host" or "cuda:2,3". Empty
  /// until the rank has chosen them.
  std::string_view device;
  std::string_view message;
};

/// Takes the place of stderr. Any thread may call it, at the same time as others, and for as long
/// as anything from the context lives. It must not call repliq. What it throws is dropped.
using Logger = std::function<void(const LogLine&)>;

}  // namespace repliq
