#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <unordered_set>

#include "model/draft.hpp"
#include "model/head.hpp"
#include "model/manifest.hpp"
#include "replication/log/audience.hpp"
#include "replication/log/fallbacks.hpp"
#include "replication/log/numbering.hpp"
#include "replication/log/resident_versions.hpp"
#include "replication/replicator.hpp"
#include "replication/service_context.hpp"

namespace repliq::detail {

/// The versions of one store on this rank, in one group: it runs the VersionLog on real ones, and
/// moves the head. It outlives a lazy store for as long as other ranks need it. Thread-safe.
class History : public std::enable_shared_from_this<History> {
 public:
  /// `key` is the store's in this process. Call start next.
  History(const Replicator& replicator, std::uint64_t key, int writer, bool is_lazy,
          std::shared_ptr<Head> head, std::weak_ptr<Fallbacks> fallbacks = {});
  void start();
  /// Once every rank has started, for a store that had versions before the group was made.
  void resume(const VersionRef& version, const std::set<int>& owners);

  /// The store's number in the group.
  std::uint64_t id() const noexcept { return id_; }
  std::uint64_t key() const noexcept { return key_; }
  /// The version that the last hand-over left on every rank.
  std::uint64_t epoch_start() const;
  /// For a collective call: what `proposal` changes for the ranks that have version `base`.
  Update list_changes(const Proposal& proposal, std::uint64_t base) const;
  Update read_manifest(const Message& manifest, const Version& base) const;

  /// On the writer. Throws if, with `next` as the head, snapshots would pin more than `limit`.
  void check_pins(const Version& next, std::size_t limit) const;
  void commit(Proposal proposal);
  /// As VersionLog::hand_over, with a null `version` if the head stays. `owners` have
  /// committed shards of it.
  void hand_over(int writer, VersionRef version, const std::set<int>& owners = {});
  void leave() noexcept;
  /// A snapshot has just been taken, which the writer should hear of if it lasts.
  void watch_head();

  // For a store that is served.

  /// Is new for each store that is made.
  std::uint64_t name() const noexcept { return name_; }
  /// From now on each version goes to an audience too, and `wake` is called.
  void open_to_followers(std::optional<std::size_t> pin_limit, std::function<void()> wake);
  void close_to_followers() noexcept;
  /// Makes this rank keep the bases that followers have, as they now fetch from it.
  void keep_bases_for_followers();
  /// The ranks that have committed shards.
  std::set<int> shard_owners() const;
  /// Does nothing once it is closed to them.
  void with_audience(FunctionRef<void(Audience&)> use);
  void forget_follower(int number_for_bases) { bases_->forget_reader(key_, number_for_bases); }

  // For a follower's progress thread. The versions in and out are the server's.

  /// At each new connection to a server, whose history has that name.
  void meet(std::uint64_t history);
  /// `versions` are the follower's own.
  void note_fetching(std::vector<std::uint64_t> versions);
  /// The newest version that the follower knows of, and the newest that it has in full, or 0.
  std::pair<std::uint64_t, std::uint64_t> known_and_resident() const;
  std::uint64_t to_server(std::uint64_t version) const;

  // For the progress thread.
  void hear(int from, const schema::AnnouncementT& message);
  void hear(int from, const schema::ReportT& message);
  /// Says whether it sent anything.
  bool speak(ServiceContext& service);
  /// Whether it may have something to say with nothing new heard.
  bool needs_watching() const;
  bool finished() const;
  /// No more will be sent or heard.
  void detach();

 private:
  using Lock = std::lock_guard<std::recursive_mutex>;

  /// The bytes that only snapshots would hold, and whose the oldest of those is.
  std::pair<std::size_t, std::string> pinned_beside(const Version& next) const;
  Message manifest_between(std::uint64_t base, std::uint64_t version) const;
  void note_bases(const Version& previous);
  void look_at_head(Clock::time_point now);
  void keep_for_followers();
  /// What a follower's server needs to hear of a report, if that is news.
  std::optional<Report> report_to_server(Report report);
  void install(VersionRef version);
  void fetch_moved_arrays(const Version& previous) const;
  void unpin(std::uint64_t version) noexcept;
  void notify();

  LocalState& local_;
  const std::uint64_t id_;
  const std::uint64_t key_;
  const int ranks_;
  const bool is_lazy_;
  const std::shared_ptr<Head> head_;
  const std::weak_ptr<Fallbacks> fallbacks_;
  const std::shared_ptr<Bases> bases_;
  bool keeps_bases_;
  const std::uint64_t name_ = unique_number();
  /// Recursive, since replacing the head may drop a pin.
  mutable std::recursive_mutex mutex_;
  /// Null if there is no other rank to tell between collective calls.
  ReplicationService* service_;
  /// The head, without its pin.
  VersionRef newest_;
  VersionLog log_;
  /// The names that an immediate store has dropped since the last hand-over. It does not keep that
  /// version to compare with, as its arrays may be large.
  std::unordered_set<std::string> erased_;

  /// Whether the progress thread looks at the head's snapshots, and until when it does at least.
  std::atomic<bool> is_watched_ = false;
  Clock::time_point watched_until_;
  /// A reader that takes snapshots in a loop must not report each.
  Clock::time_point next_release_;

  std::set<int> shard_owners_;
  std::optional<Audience> audience_;
  std::function<void()> wake_publisher_;

  /// What only a follower has.
  struct Following {
    Numbering numbering;
    ResidentVersions resident;
    std::optional<Report> last_report;
    std::uint64_t newest_resident = 0;
  };
  std::optional<Following> following_;
};

}  // namespace repliq::detail
