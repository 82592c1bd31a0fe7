#pragma once

#include <chrono>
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
  /// The base is 0 if the writer no longer has the reader's version.
  std::uint64_t base = 0;
  std::uint64_t version = 0;
  /// For a rank that has been the writer, and so may own bytes that others need.
  std::optional<Wanted> wanted{};
};

/// What a reader does with its versions, besides holding snapshots of old ones.
struct Uses {
  /// Whether a snapshot or a fetch holds its head too.
  bool pins_head = false;
  /// The versions that it keeps for followers. They do not count towards a store's pin limit.
  std::vector<std::uint64_t> served{};
  /// Those that a follower is fetching from.
  std::vector<std::uint64_t> fetching{};

  friend bool operator==(const Uses&, const Uses&) = default;
};

/// To the writer: acknowledges an announcement, or says that a pin has gone.
struct Report {
  std::uint64_t epoch = 0;
  std::uint64_t serial = 0;
  std::uint64_t head = 0;
  /// Whether the rank has let go of the store, and wants no newer version.
  bool left = false;
  /// These include the head, unless it has left.
  std::vector<std::uint64_t> pins{};
  Uses uses{};

  friend bool operator==(const Report&, const Report&) = default;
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
///
/// A reader that pins nothing is *idle*. It may pin its head, or the version on its way to it, at
/// any moment, so the writer holds those too, but no more than `most_idle_versions` for all such
/// readers. While a new version would exceed that, the writer goes on offering the last one. That
/// ends as readers answer, or as the holds of those that stay silent for the `grace` lapse.
class VersionLog {
 public:
  using Time = std::chrono::steady_clock::time_point;
  static constexpr std::size_t most_idle_versions = 4;
  static constexpr std::chrono::milliseconds grace{500};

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
  /// Just before such a call, whose version has bytes of those ranks. They keep them from then on,
  /// as former writers do.
  void add_keepers(const std::set<int>& ranks) { keepers_.insert(ranks.begin(), ranks.end()); }
  void unpin(std::uint64_t version);
  void leave();
  const Uses& uses() const noexcept { return uses_; }
  void set_uses(Uses uses);

  // Followers are readers that come and go, in a log that never changes its writer.

  /// On the writer. A reader's first report admits it.
  void admit(int reader);
  void remove(int reader);
  /// On the writer: the old versions that are kept for readers which are not idle.
  std::vector<std::uint64_t> pinned_versions() const;
  /// Lets go of one of those: the oldest that nobody fetches from, or else the newest, so that the
  /// fetch which has got furthest can end. Returns the readers that pinned it.
  std::pair<std::uint64_t, std::vector<int>> evict();
  /// On a reader whose connection is new, as the writer knows nothing of it.
  void start_over();

  /// Whether the announcement is to become the head. If so, receive needs its contents.
  bool brings_version(const Announcement& announcement) const noexcept;
  void receive(const Announcement& announcement, Contents contents);
  void receive(int from, const Report& report);
  /// What is to be sent now. It also lets go of the versions that nobody needs.
  Outbox take_outbox(Time now);
  /// Whether an outbox may fill with time alone.
  bool awaits_lapse() const noexcept { return next_lapse_.has_value(); }

  /// The versions that this rank keeps, which include both ends of each announcement.
  const std::map<std::uint64_t, Contents>& kept() const noexcept { return kept_; }
  /// On the writer: those among them that it holds for idle readers.
  std::vector<std::uint64_t> idle_versions() const;
  /// On the writer: the last word of a reader, or null.
  const Report* report_of(int reader) const;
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
    Time announced_at{};
    /// Whether nothing is held for it, until it reports again.
    bool lapsed = false;
    std::optional<Wanted> told{};

    bool is_idle() const noexcept;
    bool awaited() const noexcept { return !reported || last.serial < serial; }
  };

  bool is_writer() const noexcept { return writer_ == rank_; }
  void install(std::uint64_t version, Contents contents);
  void count(const Reader& reader, int change);
  void expect_readers(const Reader& each);
  bool has_room() const;
  void let_holds_lapse(Time now);
  Wanted wanted() const;
  void announce(int rank, const Wanted& wanted, Time now, Outbox& outbox);
  void keep_only(const Wanted& wanted);

  int rank_;
  int ranks_;
  int writer_;
  bool is_lazy_;
  std::uint64_t epoch_ = 0;
  std::uint64_t head_ = 0;
  bool left_ = false;
  std::set<std::uint64_t> pins_{0};
  Uses uses_;
  /// The ranks that have been the writer, or have committed shards.
  std::set<int> keepers_;
  std::map<std::uint64_t, Contents> kept_;
  bool changed_ = false;

  // As a reader.
  std::uint64_t acknowledged_ = 0;
  bool released_ = false;
  /// Reports for a hand-over that this rank has yet to make.
  std::map<int, Report> early_;

  // As the writer.
  std::map<int, Reader> readers_;
  /// For each version, how many readers want it: those that pin something, and the idle ones.
  std::map<std::uint64_t, int> demand_;
  std::map<std::uint64_t, int> idle_demand_;
  /// The version that readers are told of. It is the head, if there is room for that.
  std::uint64_t offered_ = 0;
  std::optional<Time> next_lapse_;
  int following_ = 0;
  int unreported_ = 0;
  std::uint64_t epoch_start_ = 0;
  /// The readers that may be due an announcement.
  std::vector<int> due_;
  std::uint64_t announced_ = 0;
};

}  // namespace repliq::detail
