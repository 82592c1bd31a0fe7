#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "replication/log/version_log.hpp"

namespace repliq::test {

/// A job of simulated ranks that run the real VersionLog on stand-ins for versions. Its
/// messages wait on their links until they are delivered. Each step throws at a broken promise.
class World {
 public:
  /// A value, which is named by the version that wrote it.
  struct Value {
    std::uint64_t version = 0;
    int owner = 0;

    friend bool operator==(const Value&, const Value&) = default;
  };
  /// Each name's value. Version 0 stands for a name that is not there.
  using Contents = std::vector<Value>;

  World(int ranks, std::size_t names);

  int ranks() const { return static_cast<int>(ranks_.size()); }
  int writer() const { return writer_; }
  bool has_left(int rank) const { return ranks_[rank].left; }
  std::uint64_t messages() const { return messages_; }
  std::uint64_t writers_messages() const { return writers_messages_; }
  std::uint64_t version_of(int rank) const { return ranks_[rank].protocol.head(); }
  std::size_t kept(int rank) const { return ranks_[rank].protocol.kept().size(); }

  /// Sets the names in one mask, and erases those in the other.
  void commit(std::uint32_t set, std::uint32_t erase);
  void pin(int rank);
  void unpin(int rank, std::size_t which);
  void leave(int rank);
  /// So much that the holds of silent ranks may lapse.
  void pass_time() { now_ += detail::VersionLog::grace; }
  /// Checks that every array of each version that the rank holds is right, and can be fetched.
  void read_everything(int rank) const;

  /// Lets a rank send what it has to say, or take the next message from another.
  void speak(int rank);
  bool hear(int rank, int from);
  /// Runs all ranks but `stalled` until none has anything to do.
  void settle(std::optional<int> stalled = {});

  /// A collective call begins, once every rank knows the newest version. Ranks leave it one by one.
  void begin_hand_over(int writer, bool with_commit);
  bool in_hand_over(int rank) const { return ranks_[rank].pending_hand_over; }
  void end_hand_over(int rank);
  bool all_know_the_newest() const;

  /// For when it has settled: no rank is behind, and none keeps what nobody needs.
  void require_rest() const;

 private:
  using Version = std::pair<std::uint64_t, Contents>;
  using Pin = std::shared_ptr<const Version>;
  struct Announced {
    detail::Announcement announcement;
    std::map<std::size_t, Value> changes;
  };
  using Message = std::variant<Announced, detail::Report>;
  struct Rank {
    detail::VersionLog protocol;
    Pin head;
    std::vector<Pin> snapshots{};
    bool left = false;
    bool pending_hand_over = false;
    /// Once it has finished, it drops every message.
    bool gone = false;
    /// The writer's last announcement to it, and when that was.
    std::uint64_t serial = 0;
    detail::VersionLog::Time announced_at{};
    /// The writer may have let go of the versions up to this one, while it was silent and idle.
    std::uint64_t lapsed_through = 0;
    /// By sender.
    std::map<int, std::deque<Message>> inbox{};
  };

  void send(int from, int to, Message message);
  void note_lapses(const detail::VersionLog& writer);
  void move_head(Rank& rank, Pin version);
  static void release(Rank& rank, std::uint64_t version);
  bool can_serve(const Value& value, std::size_t name) const;

  std::vector<Rank> ranks_;
  /// The plain model: every version that there has been.
  std::vector<Contents> truth_;
  detail::VersionLog::Time now_{};
  int writer_ = 0;
  std::uint64_t hand_over_version_ = 0;
  std::uint64_t messages_ = 0;
  std::uint64_t writers_messages_ = 0;
};

}  // namespace repliq::test
