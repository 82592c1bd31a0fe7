#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "replication/log/numbering.hpp"

namespace repliq::test {

/// A server and its followers, which run the real VersionLog and Numbering on stand-ins for
/// versions. Their messages wait on their links, and are lost with them. Each step throws at a
/// broken promise.
class FollowerWorld {
 public:
  /// The server keeps no more than `most_pinned` old versions for followers that pin them.
  FollowerWorld(int followers, std::size_t most_pinned);

  int followers() const { return static_cast<int>(followers_.size()); }
  std::uint64_t servers_messages() const { return servers_messages_; }
  std::uint64_t followers_messages() const { return followers_messages_; }
  std::size_t kept_versions() const { return server_.value().kept().size(); }
  std::uint64_t evictions() const { return evictions_; }

  /// Sets the names in the mask.
  void commit(std::uint32_t names);
  void pin(int follower);
  void unpin(int follower, std::size_t which);
  void pass_time() { now_ += detail::VersionLog::grace; }

  /// Gives a follower a link, unless it has one.
  void connect(int follower);
  /// Its link ends with all that is on it. The server finds out only at end_leases.
  void disconnect(int follower);
  void end_leases();
  void restart_follower(int follower);
  void restart_server();

  void server_speaks();
  void follower_speaks(int follower);
  /// Each takes the next message on a follower's link, and says whether there was one.
  bool server_hears(int follower);
  bool follower_hears(int follower);
  /// Connects all, and runs until none has anything to do.
  void settle();

  /// No follower holds a torn version, or takes one version for another, and no pin has been
  /// dropped without an eviction.
  void require_promises() const;
  /// For when it has settled: no follower is behind, and the server keeps nothing needless.
  void require_rest() const;

 private:
  /// Each name's value. No two commits, of any history, write the same.
  using Contents = std::vector<std::uint64_t>;
  struct Version {
    std::uint64_t number;
    /// Which of `truth_` it is meant to be.
    std::size_t commit;
    Contents contents;
  };
  using Pin = std::shared_ptr<const Version>;
  struct Announced {
    detail::Announcement announcement;
    std::size_t commit;
    std::map<std::size_t, std::uint64_t> changes;
  };
  struct Follower {
    Follower();

    detail::VersionLog log;
    detail::Numbering numbering;
    Pin head;
    std::vector<Pin> snapshots;
    /// The server's number for its link.
    std::optional<int> link;
    std::deque<Announced> inbox;
    std::deque<detail::Report> outbox;
    /// The versions whose pins the server has heard of while it still had them.
    std::set<std::uint64_t> promised;
  };

  static Pin empty_version();
  static void release(Follower& follower, std::uint64_t version);
  const Version& kept(std::uint64_t version) const;

  const std::size_t most_pinned_;
  std::vector<Follower> followers_;
  std::vector<Contents> truth_;
  detail::VersionLog::Time now_{};

  std::uint64_t history_ = 0;
  std::optional<detail::VersionLog> server_;
  Pin head_;
  /// The follower at the end of each link.
  std::map<int, int> links_;
  std::vector<int> dead_links_;
  int last_link_ = 1;

  std::uint64_t servers_messages_ = 0;
  std::uint64_t followers_messages_ = 0;
  std::uint64_t evictions_ = 0;
};

}  // namespace repliq::test
