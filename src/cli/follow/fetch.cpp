#include <cstdio>
#include <thread>

#include <fmt/core.h>

#include <repliq/repliq.hpp>

#include "cli/follow/stop.hpp"
#include "cli/output.hpp"
#include "cli/progress_bar.hpp"

namespace repliq::cli {
namespace {

using namespace std::chrono_literals;

/// Returns the size of the snapshot's arrays.
std::size_t make_resident(const Snapshot& snapshot, Device device) {
  std::vector<std::string> names;
  std::vector<ArrayInfo> absent = snapshot.list();
  std::size_t total = 0;
  for (const ArrayInfo& array : absent) {
    names.push_back(array.name);
    total += array.bytes;
  }
  ProgressBar bar("fetching");
  std::size_t done = 0;
  for (const Prefetch prefetch = snapshot.prefetch(names); !prefetch.done();
       std::this_thread::sleep_for(20ms)) {
    if (should_stop()) throw Error(ErrorCode::interrupted, "the fetch was interrupted");
    std::erase_if(absent, [&](const ArrayInfo& array) {
      const bool has_come = snapshot.is_resident(array.name, device);
      done += has_come ? array.bytes : 0;
      return has_come;
    });
    bar(done, total);
  }
  return total;
}

/// Returns the version.
std::uint64_t save_newest(const Follower& store, const std::string& path, std::size_t shard_bytes) {
  const Snapshot snapshot = store.snapshot();
  const std::size_t bytes = make_resident(snapshot, store.context().device(0));
  {
    ProgressBar bar("saving");
    save(snapshot, path, {.shard_bytes = shard_bytes, .progress = std::ref(bar)});
  }
  fmt::print("saved version {}, {} of {}, to {}\n", snapshot.version(),
             count_of(snapshot.size(), "array"), format_size(bytes), printable(path));
  static_cast<void>(std::fflush(stdout));
  return snapshot.version();
}

void run_follower(const FetchArguments& arguments) {
  const std::size_t shard_bytes = arguments.shard_bytes ? parse_size(*arguments.shard_bytes) : 0;
  const std::chrono::milliseconds patience = arguments.follow
                                                 ? std::chrono::milliseconds(std::chrono::years(10))
                                                 : std::chrono::seconds(arguments.timeout_seconds);
  const Follower store = follow(
      arguments.address, {.devices = "host", .interrupt = should_stop, .start_timeout = patience});
  for (std::uint64_t saved = 0; arguments.follow || saved == 0;) {
    if (!store.wait_for(saved + 1, patience))
      throw Error(ErrorCode::timeout,
                  fmt::format("the store at {} has no version yet", arguments.address));
    try {
      saved = save_newest(store, arguments.save, shard_bytes);
    } catch (const FatalError&) {
      throw;
    } catch (const Error& error) {
      const bool may_pass = error.code() == ErrorCode::evicted ||
                            (arguments.follow && (error.code() == ErrorCode::transport ||
                                                  error.code() == ErrorCode::timeout));
      if (!may_pass || !rest(1s)) throw;
      print_warning(fmt::format("{}; trying again", error.what()));
    }
  }
}

}  // namespace

ExitStatus fetch(const FetchArguments& arguments) try {
  catch_stop_signals();
  run_follower(arguments);
  return exit_done;
} catch (const std::exception& error) {
  return should_stop() && arguments.follow ? exit_done : fail_alone(error);
}

}  // namespace repliq::cli
