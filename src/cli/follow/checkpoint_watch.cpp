#include "cli/follow/checkpoint_watch.hpp"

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

CheckpointWatch::Look CheckpointWatch::look() const try {
  Look found;
  std::string stale;
  for (const std::filesystem::path& path : repliq::inspect(path_).files) {
    const detail::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status {};
    if (fstat(file.get(), &status) != 0) return {{}, printable(path.native()) + " has gone"};
    if (is_open_for_writing(file)) found.obstacle = printable(path.native()) + " is open for writing";
    const Stamp& stamp = found.files[path] = {status.st_dev, status.st_ino, status.st_size,
                                              status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
    if (const auto old = loaded_.find(path); old != loaded_.end() && old->second == stamp)
      stale = printable(path.native());
  }
  if (!stale.empty() && found.files != loaded_)
    found.obstacle = fmt::format("some shards are new, and {} is not; touch it if it is meant to stay", stale);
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
