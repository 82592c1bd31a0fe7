#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

namespace repliq::detail {

/// The versions that some rank pins, or may yet pin.
struct Wanted {
  /// All below this one, until every rank has reported to a new writer.
  std::uint64_t below = 0;
  std::vector<std::uint64_t> versions{};

  bool empty() const noexcept { return below == 0 && versions.empty(); }
  friend bool operator==(const Wanted&, const Wanted&) = default;
};

/// From the writer. A rank has at most one that it has not acknowledged.
struct Announcement {
  /// Counts hand-overs.
  std::uint64_t epoch = 0;
  std::uint64_t serial = 0;
  /// The reader's newest version, and the one that it is to build from that. They may be the same.
  std::uint64_t base = 0;
  std::uint64_t version = 0;
  /// For a rank that has been the writer, and so may own bytes that others need.
  std::optional<Wanted> wanted{};
};

/// To the writer: acknowledges an announcement, or says that a pin has gone.
struct Report {
  std::uint64_t epoch = 0;
  std::uint64_t serial = 0;
  std::uint64_t head = 0;
  /// Whether the rank has let go of the store, and wants no newer version.
  bool left = false;
  std::vector<std::uint64_t> pins{};
};

/// One rank's side of a store: who must be told of which version, and which versions must be
/// kept because a rank may fetch from them. It does no I/O, and knows nothing of their contents.
/// Messages between two ranks must arrive in order.
///
/// In an immediate store the ranks learn of versions only in collective calls, and get every byte
/// with them. So it has no messages and no pins, and nothing is kept.
///
/// A former writer must keep the bytes that it wrote for as long as any rank may fetch them, but it
/// does not see every version. It does see each one that it writes. So to serve version V, it keeps
/// the newest version at or below V that it has seen. Say that rank 0 wrote version 3, and then saw
/// only 6. If a reader pins 5, rank 0 keeps 3, which has all the bytes in 5 that are rank 0's.
class VersionLog {
 public:
  using Contents = std::shared_ptr<const void>;
  struct Outbox {
    std::vector<std::pair<int, Announcement>> announcements;
    std::optional<Report> report;
  };

  /// Every rank starts with version 0 as its head.
  VersionLog(int rank, int ranks, int writer, Contents empty, bool is_lazy = true);

  int writer() const noexcept { return writer_; }
  std::uint64_t head() const noexcept { return head_; }
  /// The version of the last hand-over, which every rank had then.
  std::uint64_t epoch_start() const noexcept { return epoch_start_; }

  // A version that becomes the head is pinned here until unpin.

  void commit(std::uint64_t version, Contents contents);
  /// Every rank calls this in a collective call that leaves them all with `version`. The writer may
  /// stay the same.
  void hand_over(int writer, std::uint64_t version, Contents contents);
  void unpin(std::uint64_t version);
  void leave();

  /// Whether the announcement is to become the head. If so, receive needs its contents.
  bool brings_version(const Announcement& announcement) const noexcept;
  void receive(const Announcement& announcement, Contents contents);
  void receive(int from, const Report& report);
  /// What is to be sent now. It also lets go of the versions that nobody needs.
  Outbox take_outbox();

  /// The versions that this rank keeps, which include both ends of each announcement.
  const std::map<std::uint64_t, Contents>& kept() const noexcept { return kept_; }
  /// On the writer: the ranks, with each version that they pin besides their head.
  std::vector<std::pair<int, std::uint64_t>> old_pins() const;
  /// Whether this rank has left, and no other will need it again.
  bool finished() const noexcept;

 private:
  struct Reader {
    Report last{};
    bool reported = true;
    std::uint64_t serial = 0;
    /// The version in the announcement that it has not acknowledged.
    std::optional<std::uint64_t> in_flight{};
    std::optional<Wanted> told{};

    bool awaited() const noexcept { return !reported || last.serial < serial; }
  };

  bool is_writer() const noexcept { return writer_ == rank_; }
  void install(std::uint64_t version, Contents contents);
  void count(const Reader& reader, int change);
  Wanted wanted() const;
  void announce(int rank, const Wanted& wanted, Outbox& outbox);
  void keep_only(const Wanted& wanted);

  int rank_;
  int ranks_;
  int writer_;
  bool is_lazy_;
  std::uint64_t epoch_ = 0;
  std::uint64_t head_ = 0;
  bool left_ = false;
  std::set<std::uint64_t> pins_{0};
  /// The ranks that have been the writer.
  std::set<int> keepers_;
  std::map<std::uint64_t, Contents> kept_;
  bool changed_ = false;

  // As a reader.
  std::uint64_t acknowledged_ = 0;
  bool released_ = false;
  /// Reports for a hand-over that this rank has yet to make.
  std::map<int, Report> early_;

  // As the writer.
  std::vector<Reader> readers_;
  /// For each version, how many readers want it.
  std::map<std::uint64_t, int> demand_;
  int following_ = 0;
  int unreported_ = 0;
  std::uint64_t epoch_start_ = 0;
  /// The readers that may be due an announcement.
  std::vector<int> due_;
  std::uint64_t announced_ = 0;
};

}  // namespace repliq::detail
