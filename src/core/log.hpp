#pragma once

#include <memory>
#include <string_view>

namespace spdlog {
class logger;
}

namespace repliq::detail {

enum class LogLevel { debug, info, warn, error, off };

LogLevel parse_log_level(std::string_view text);

/// One rank's log, on stderr. It keeps spdlog's headers out of the rest of the library.
class Log {
 public:
  explicit Log(int rank);

  void set_level(LogLevel level);
  void debug(std::string_view message) const noexcept { write(LogLevel::debug, message); }
  void info(std::string_view message) const noexcept { write(LogLevel::info, message); }
  void warn(std::string_view message) const noexcept { write(LogLevel::warn, message); }
  void error(std::string_view message) const noexcept { write(LogLevel::error, message); }

 private:
  void write(LogLevel level, std::string_view message) const noexcept;

  std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace repliq::detail
