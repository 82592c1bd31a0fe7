#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include <repliq/device.hpp>
#include <repliq/log.hpp>

namespace repliq::detail {

/// One rank's log. Copies write to the same place.
class Log {
 public:
  /// Without a logger, lines go to stderr through spdlog.
  Log(int rank, LogLevel level, Logger logger = {});
  /// A copy whose lines name those devices.
  Log about(std::span<const Device> devices) const;
  Log about(const Device& device) const { return about({&device, 1}); }

  bool wants(LogLevel level) const noexcept { return level >= level_; }
  void write(LogLevel level, std::string_view message) const noexcept;
  void debug(std::string_view message) const noexcept { write(LogLevel::debug, message); }
  void info(std::string_view message) const noexcept { write(LogLevel::info, message); }
  void warn(std::string_view message) const noexcept { write(LogLevel::warn, message); }
  void error(std::string_view message) const noexcept { write(LogLevel::error, message); }

 private:
  int rank_;
  LogLevel level_;
  std::shared_ptr<const Logger> logger_;
  std::string device_;
};

}  // namespace repliq::detail
