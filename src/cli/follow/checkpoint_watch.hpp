#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>

namespace repliq::cli {

/// Tells when a path holds a new checkpoint that is whole, although some other program may be
/// writing it in place, one shard after another.
class CheckpointWatch {
 public:
  using Clock = std::chrono::steady_clock;

  CheckpointWatch(std::filesystem::path path, Clock::duration settling_time)
      : path_(std::move(path)), settling_time_(settling_time) {}

  /// Looks at the files. Says whether all of them are new, and have been left alone for the
  /// settling time. If something else keeps them from being that for so long, it warns, once.
  bool has_news();
  /// Throws unless the files are still those of the last look.
  void require_unchanged() const;
  /// Those of the last look have been loaded.
  void note_loaded() {
    loaded_ = seen_.files;
    last_warning_.clear();
  }
  /// They could not be, and are not to be tried again for some time.
  void note_failure(const std::string& cause);

 private:
  using Time = std::pair<std::int64_t, std::int64_t>;
  struct Stamp {
    std::uint64_t device;
    std::uint64_t inode;
    std::int64_t size;
    Time written;
    /// Unlike the other, no program can set this one.
    Time changed;

    friend bool operator==(const Stamp&, const Stamp&) = default;
  };
  using Files = std::map<std::filesystem::path, Stamp>;
  struct Look {
    Files files{};
    /// Why they are not a whole checkpoint, if they are not.
    std::string obstacle{};

    friend bool operator==(const Look&, const Look&) = default;
  };

  Look look() const;
  /// Why the shards may be of different saves, or nothing.
  std::string find_mix(const Files& shards, const std::filesystem::path& index) const;
  void warn_once(const std::string& obstacle);

  std::filesystem::path path_;
  Clock::duration settling_time_;
  Files loaded_;
  Look seen_;
  Clock::time_point settled_at_;
  std::string last_warning_;
};

}  // namespace repliq::cli
