#include "cli/follow/stop.hpp"

#include <atomic>
#include <csignal>
#include <cstdio>
#include <thread>

#include <fmt/core.h>

namespace repliq::cli {
namespace {

std::atomic<bool> was_told_to_stop = false;

}  // namespace

void catch_stop_signals() {
  // Whoever reads the output may want only its first line.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  for (const int signal : {SIGTERM, SIGINT})
    static_cast<void>(std::signal(signal, [](int) { was_told_to_stop = true; }));
}

bool should_stop() { return was_told_to_stop; }

bool rest(std::chrono::milliseconds time) {
  constexpr std::chrono::milliseconds slice(50);
  for (; time.count() > 0 && !should_stop(); time -= slice) std::this_thread::sleep_for(slice);
  return !should_stop();
}

void print_warning(std::string_view message) { fmt::print(stderr, "repliq: {}\n", message); }

ExitStatus fail_alone(const std::exception& error) {
  print_warning(error.what());
  const auto* known = dynamic_cast<const Error*>(&error);
  return known != nullptr && known->code() == ErrorCode::invalid_argument ? exit_bad_usage
                                                                          : exit_failed;
}

}  // namespace repliq::cli
