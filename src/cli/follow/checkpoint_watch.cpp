#include "cli/follow/checkpoint_watch.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <repliq/checkpoint.hpp>

#include "cli/follow/stop.hpp"
#include "cli/output.hpp"
#include "core/unique_handle.hpp"

namespace repliq::cli {
namespace {

/// The kernel refuses a read lease on such a file. It can tell only for this user's own files, and
/// for writers on this machine.
bool is_open_for_writing(const detail::Descriptor& file) {
  static_cast<void>(std::signal(SIGIO, SIG_IGN));  // A writer that comes meanwhile would raise it.
  return fcntl(file.get(), F_SETLEASE, F_RDLCK) != 0 && errno == EAGAIN;
}

}  // namespace

/// A save writes its index last. Without that sign, a whole save is known by having replaced every
/// shard of the last one that was loaded.
std::string CheckpointWatch::find_mix(const Files& shards,
                                      const std::filesystem::path& index) const {
  struct stat status {};
  if (index.empty() || shards == loaded_ || stat(index.c_str(), &status) != 0) return {};
  const Time indexed(status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
  if (std::ranges::all_of(shards,
                          [&](const auto& shard) { return shard.second.written <= indexed; }))
    return {};
  for (const auto& [path, stamp] : shards) {
    const auto old = loaded_.find(path);
    if (old != loaded_.end() ? old->second == stamp : loaded_.empty() && stamp.written < indexed) {
      return fmt::format(
          "some shards are newer than the index, and {} is not new; touch the index if the "
          "checkpoint is whole",
          printable(path.native()));
    }
  }
  return {};
}

CheckpointWatch::Look CheckpointWatch::look() const try {
  Look found;
  const CheckpointInfo checkpoint = repliq::inspect(path_);
  for (const std::filesystem::path& path : checkpoint.files) {
    const detail::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status {};
    if (fstat(file.get(), &status) != 0) return {{}, printable(path.native()) + " has gone"};
    if (is_open_for_writing(file))
      found.obstacle = printable(path.native()) + " is open for writing";
    found.files[path] = {status.st_dev,
                         status.st_ino,
                         status.st_size,
                         {status.st_mtim.tv_sec, status.st_mtim.tv_nsec},
                         {status.st_ctim.tv_sec, status.st_ctim.tv_nsec}};
  }
  if (found.obstacle.empty()) found.obstacle = find_mix(found.files, checkpoint.index);
  return found;
} catch (const Error& error) {
  return {{}, error.what()};
}

bool CheckpointWatch::has_news() {
  if (Look now = look(); now != seen_) {
    seen_ = std::move(now);
    settled_at_ = Clock::now() + settling_time_;
  }
  if (Clock::now() < settled_at_) return false;
  if (!seen_.obstacle.empty()) warn_once(seen_.obstacle);
  return seen_.obstacle.empty() && seen_.files != loaded_;
}

void CheckpointWatch::require_unchanged() const {
  if (look() != seen_) throw Error(ErrorCode::file, "it was changed while being read");
}

void CheckpointWatch::note_failure(const std::string& cause) {
  warn_once(cause);
  settled_at_ = Clock::now() + std::chrono::seconds(10);
}

void CheckpointWatch::warn_once(const std::string& obstacle) {
  if (std::exchange(last_warning_, obstacle) != obstacle)
    print_warning("waiting for a whole checkpoint: " + obstacle);
}

}  // namespace repliq::cli
