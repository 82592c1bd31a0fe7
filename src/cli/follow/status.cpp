#include <algorithm>
#include <csignal>
#include <cstdlib>

#include <fmt/core.h>

#include <repliq/options.hpp>
#include <repliq/serving.hpp>

#include "cli/follow/stop.hpp"
#include "cli/output.hpp"

namespace repliq::cli {
namespace {

void print_table(const ServerStatus& server) {
  fmt::print("store      {} at {}\n", printable(server.store), printable(server.address));
  fmt::print("version    {}: {}, {}\n", server.version, count_of(server.arrays, "array"),
             format_size(server.bytes));
  fmt::print("followers  {}, which pin {}; {} sent, {}\n", server.followers.size(),
             format_size(server.pinned_bytes), format_size(server.bytes_sent),
             count_of(server.evictions, "eviction"));
  if (!server.fault.empty()) fmt::print("fault      {}\n", printable(server.fault));
  if (server.followers.empty()) return;

  std::size_t width = std::string_view("follower").size();
  for (const FollowerStatus& each : server.followers)
    width = std::max(width, printable(each.name).size());
  const auto print_row = [&](const std::string& name, const auto&... cells) {
    fmt::print("{:<{}}", name, width);
    (fmt::print("  {:>11}", cells), ...);
    fmt::print("\n");
  };
  fmt::print("\n");
  print_row("follower", "version", "lag", "fetched", "from server", "received", "relayed",
            "last heard");
  for (const FollowerStatus& each : server.followers) {
    print_row(printable(each.name), each.version, each.lag, each.fetched_version,
              format_size(each.bytes_from_server), format_size(each.bytes_received),
              format_size(each.bytes_relayed), fmt::format("{:.1f} s ago", each.seconds_silent));
  }
}

}  // namespace

ExitStatus status(const StatusArguments& arguments) try {
  // It has nothing to put away, but as a container's first process it would ignore the signal.
  static_cast<void>(std::signal(SIGTERM, [](int) { std::_Exit(exit_failed); }));
  const ServerStatus server =
      ask_status(arguments.address, {}, std::chrono::seconds(arguments.timeout_seconds));
  if (arguments.json) {
    fmt::print("{}\n", to_json(server));
  } else if (arguments.prometheus) {
    fmt::print("{}", to_prometheus(server));
  } else {
    print_table(server);
  }
  return exit_done;
} catch (const Error& error) {
  return fail_alone(error);
}

}  // namespace repliq::cli
