#include "core/log.hpp"

#include <array>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace repliq::detail {
namespace {

Logger to_stderr() {
  auto logger =
      std::make_shared<spdlog::logger>("repliq", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_level(spdlog::level::debug);
  return [logger](const LogLine& line) {
    using namespace spdlog::level;
    logger->log(std::array{debug, info, warn, err}[static_cast<std::size_t>(line.level)],
                "[rank {}{}{}] {}", line.rank, line.device.empty() ? "" : ", ", line.device,
                line.message);
  };
}

}  // namespace

Log::Log(int rank, LogLevel level, Logger logger)
    : rank_(rank),
      level_(level),
      logger_(std::make_shared<Logger>(logger ? std::move(logger) : to_stderr())) {}

Log Log::about(std::span<const Device> devices) const {
  Log log = *this;
  log.device_ = devices.front().is_host() ? "host" : "cuda";
  for (char separator = ':'; const Device& device : devices) {
    if (!device.is_host())
      log.device_ += std::exchange(separator, ',') + std::to_string(device.ordinal());
  }
  return log;
}

void Log::write(LogLevel level, std::string_view message) const noexcept try {
  if (wants(level)) (*logger_)({level, rank_, device_, message});
} catch (...) {
  // Lines are written in destructors, and halfway through collective calls.
}

}  // namespace repliq::detail
