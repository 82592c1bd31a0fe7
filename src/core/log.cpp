#include "core/log.hpp"

#include <array>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include "core/fail.hpp"

namespace repliq::detail {
namespace {

spdlog::level::level_enum to_spdlog(LogLevel level) {
  using namespace spdlog::level;
  return std::array{debug, info, warn, err, off}[static_cast<std::size_t>(level)];
}

}  // namespace

LogLevel parse_log_level(std::string_view text) {
  if (text == "debug") return LogLevel::debug;
  if (text == "info") return LogLevel::info;
  if (text == "warn" || text == "warning") return LogLevel::warn;
  if (text == "error") return LogLevel::error;
  if (text == "off") return LogLevel::off;
  reject("unknown log level {}: use debug, info, warn, error or off", quote(text));
}

Log::Log(int rank)
    : logger_(std::make_shared<spdlog::logger>(fmt::format("repliq rank {}", rank),
                                               std::make_shared<spdlog::sinks::stderr_sink_mt>())) {
  set_level(LogLevel::warn);
}

void Log::set_level(LogLevel level) { logger_->set_level(to_spdlog(level)); }

void Log::write(LogLevel level, std::string_view message) const noexcept {
  logger_->log(to_spdlog(level), spdlog::string_view_t(message));
}

}  // namespace repliq::detail
