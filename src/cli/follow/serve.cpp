#include <cmath>
#include <cstdio>

#include <fmt/core.h>

#include <repliq/repliq.hpp>

#include "cli/follow/checkpoint_watch.hpp"
#include "cli/follow/stop.hpp"
#include "cli/output.hpp"
#include "cli/progress_bar.hpp"

namespace repliq::cli {
namespace {

std::chrono::milliseconds to_duration(double seconds) {
  if (std::isnan(seconds))
    throw Error(ErrorCode::invalid_argument, "nan is not a number of seconds");
  return std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

SyncReport load_checkpoint(Store& store, const std::string& path, const CheckpointWatch* watch) {
  ProgressBar bar("loading");
  const auto on_progress = [&](std::size_t done, std::size_t total) {
    bar(done, total);
    if (done == total && watch != nullptr) watch->require_unchanged();
  };
  return load(store, path, {.replace = true, .progress = on_progress});
}

/// None if it is told to stop first.
std::optional<SyncReport> load_next(Store& store, const std::string& path, CheckpointWatch& watch) {
  for (; !should_stop(); rest(std::chrono::milliseconds(250))) {
    if (!watch.has_news()) continue;
    try {
      SyncReport loaded = load_checkpoint(store, path, &watch);
      watch.note_loaded();
      return loaded;
    } catch (const AgreedError& error) {
      watch.note_failure(error.what());
    }
  }
  return std::nullopt;
}

void run_server(const ServeArguments& arguments) {
  ServeOptions options{.lease = to_duration(arguments.lease_seconds)};
  if (arguments.pin_limit) options.pin_limit = parse_size(*arguments.pin_limit);
  Context context({.devices = "host", .interrupt = should_stop, .alone = true});
  Store store(context, arguments.name, {.mode = Sync::lazy});
  // So that a missing token or a bad address is known before a long load. A follower that comes
  // meanwhile finds a store without a version, and waits.
  store.serve(arguments.listen, options);
  store.stop_serving();

  CheckpointWatch watch(arguments.checkpoint, to_duration(arguments.settle_seconds));
  std::optional<SyncReport> loaded = arguments.watch
                                         ? load_next(store, arguments.checkpoint, watch)
                                         : load_checkpoint(store, arguments.checkpoint, nullptr);
  if (!loaded) return;
  const std::string address = store.serve(arguments.listen, options);
  while (loaded) {
    fmt::print("serving version {}, {} of {}, at {}\n", loaded->version,
               count_of(loaded->arrays, "array"), format_size(loaded->bytes), address);
    static_cast<void>(std::fflush(stdout));
    while (!arguments.watch && rest(std::chrono::seconds(1))) {
    }
    loaded = load_next(store, arguments.checkpoint, watch);
  }
}

}  // namespace

ExitStatus serve(const ServeArguments& arguments) try {
  catch_stop_signals();
  run_server(arguments);
  return exit_done;
} catch (const std::exception& error) {
  return should_stop() ? exit_done : fail_alone(error);
}

}  // namespace repliq::cli
