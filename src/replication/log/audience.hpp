#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "model/version.hpp"
#include "replication/log/version_log.hpp"

namespace repliq::detail {

/// The number that a server has among its followers. A follower is 0 to itself, as in its own job.
inline constexpr int server_peer = 1;

inline VersionRef as_version(const VersionLog::Contents& contents) {
  return std::static_pointer_cast<const Version>(contents);
}

/// The followers of a served store: a second version log, whose writer is the rank that serves,
/// whichever rank commits. It keeps what they pin within a limit.
class Audience {
 public:
  /// What one follower is to be told. `base` is null if it must get the whole version.
  struct News {
    int follower;
    Announcement announcement;
    VersionRef base;
    VersionRef version;
  };
  struct Eviction {
    std::uint64_t version;
    std::vector<int> followers;
    std::size_t limit;
  };

  Audience(const VersionRef& head, std::optional<std::size_t> pin_limit);

  const VersionLog& log() const noexcept { return log_; }
  const VersionRef& head() const noexcept { return head_; }
  void commit(const VersionRef& version);
  void hear(int follower, Report report);
  void remove(int follower) { log_.remove(follower); }

  /// The memory that only followers' pins hold.
  std::size_t pinned_bytes() const;
  /// Evicts versions until that is within the limit.
  std::vector<Eviction> enforce_limit();
  std::vector<News> take_news(VersionLog::Time now);

 private:
  VersionRef head_;
  const std::optional<std::size_t> pin_limit_;
  VersionLog log_;
  /// Pins can cost more only after a commit, or with a pin that was not there at the last check.
  bool may_be_over_limit_ = false;
  std::vector<std::uint64_t> checked_pins_;
};

/// Tied names each count.
std::size_t bytes_of_arrays(const Version& version);

}  // namespace repliq::detail
