#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include <repliq/report.hpp>
#include <repliq/serving.hpp>
#include <repliq/store.hpp>

#include "model/draft.hpp"
#include "model/head.hpp"
#include "replication/push/push.hpp"
#include "replication/replicator.hpp"

namespace repliq::detail {

class Fallbacks;
class History;
class Publisher;
struct ShardPlan;

/// A collective change, which moves the writer's role to its root.
struct Publication {
  int root = 0;
  /// Runs on the root.
  std::function<void(Draft&)> write{};
  /// Runs on the other ranks, on the version to come, before any payload moves.
  std::function<void(const Version&)> check{};
  Progress progress{};
  /// Collective, after `write`. Finds the ranks that can help an immediate store's root to read.
  std::function<Readers(Call&)> find_readers{};
  /// Runs on every rank, on the version to come. With it, the values that `write` has reserved
  /// travel at once, in either mode, from the root's arrays into the other ranks'.
  std::function<LentArrays(const Version&)> lend{};
  /// The ranks that keep packs of the version, for a commit of shards.
  std::set<int> owners{};
};

/// One rank's side of a store: its newest version, and how that changes. The modes differ in when
/// bytes move: an immediate store pushes them with each collective change, and a lazy store's
/// readers fetch them.
class StoreState {
 public:
  /// For a store that the job had before its group was made.
  struct Rejoining {
    std::uint64_t identity;
    /// As in a Succession.
    std::function<void(std::uint64_t, std::uint64_t, bool)> on_choice;
  };

  /// Collective.
  StoreState(const std::shared_ptr<Replicator>& replicator, std::string_view name,
             const StoreOptions& options, const std::optional<Rejoining>& rejoining = {});
  /// A follower's, whose replicator has a service that is linked to the server.
  StoreState(const std::shared_ptr<Replicator>& replicator, std::string_view name);
  ~StoreState();
  StoreState(const StoreState&) = delete;
  StoreState& operator=(const StoreState&) = delete;

  /// Collective, once the store's group has closed: carries it on in a new one. All then have the
  /// newest version that they can make whole as their next. No other thread may use the store
  /// during it. After an error it still has its old version.
  void join(const std::shared_ptr<Replicator>& replicator, int writer,
            const std::optional<Rejoining>& rejoining);
  /// The same on every rank, in every group. It is 0 while the store is a newcomer's own.
  std::uint64_t identity() const noexcept { return identity_; }
  /// This process has been out of the job, so its versions no longer count.
  void disown() noexcept { identity_ = 0; }

  const std::shared_ptr<Replicator>& replicator() const noexcept { return replicator_; }
  LocalState& local() const noexcept { return local_; }
  Group& group() const noexcept { return *replicator_->group; }
  const std::string& name() const noexcept { return name_; }
  const StoreOptions& options() const noexcept { return options_; }
  const Head& head() const noexcept { return *head_; }
  /// The head, for a snapshot.
  VersionRef pin_head() const;
  /// For a follower, -1.
  int writer() const noexcept { return writer_; }
  void refuse_if_follower() const;
  void require_writer() const;
  /// For a lazy store's reader that looks for new versions: makes the job fail if the writer has
  /// stopped answering. Says whether this rank is such a reader.
  bool ask_after_writer() const noexcept;

  /// Returns null in a newcomer, which begins to serve once it has joined its job.
  std::shared_ptr<Publisher> serve(std::string_view address, const std::string& token,
                                   const ServeOptions& options);
  /// After a regroup: serves at the address that it had, if any.
  std::shared_ptr<Publisher> resume_serving();
  /// Null unless this rank is serving the store.
  std::shared_ptr<Publisher> publisher() const;
  void stop_serving() noexcept;

  std::unique_ptr<Draft> new_draft() const;
  std::uint64_t commit(Draft& draft);

  /// Runs a collective call on this store, named by its `action`, such as "sync". Commits wait
  /// for its `body`, but not for the `rest`.
  void run(std::string_view action, const std::function<void(Call&)>& body,
           const std::function<void(Call&)>& rest = {});

  /// A follower first waits for its server's newest version, outside any collective call.
  void sync_with_server() const;

  // The steps of such a call.

  struct Synced {
    SyncReport report;
    /// The same on every rank, though the head may have moved on by the time the call returns.
    VersionRef version;
  };
  Synced sync(Call& call);
  SyncReport publish(Call& call, const Publication& publication);
  void hand_over(Call& call, int rank);

  /// The last commit of shards: this rank's description of its own, and the plan for all.
  struct LastShards {
    Message description{};
    std::shared_ptr<const ShardPlan> plan{};
  };
  LastShards& last_shards() noexcept { return last_shards_; }

 private:
  bool is_lazy() const noexcept { return options_.mode == Sync::lazy; }
  /// Makes the root's `proposal` every rank's head, and the root the writer. `packs` are those of
  /// the publication's own draft.
  SyncReport spread(Call& call, const Publication& publication, const Proposal& proposal,
                    const Packs& packs);
  /// For a lazy store's root, once the bytes are in place.
  void take_digests(const Packs& packs) const;
  /// After a push from `root`, once the old version has gone.
  void tidy_after_push(Call& call, int root);

  std::shared_ptr<Replicator> replicator_;
  LocalState& local_;
  const std::string name_;
  const StoreOptions options_;
  /// Names the store in this process, whichever group it is in.
  const std::uint64_t key_ = local_.next_id();
  std::atomic<int> writer_;
  std::shared_ptr<Head> head_ = std::make_shared<Head>(name_);
  std::shared_ptr<History> history_;
  mutable std::mutex publisher_mutex_;
  std::shared_ptr<Publisher> publisher_;
  struct Serving {
    std::string address;
    std::string token;
    ServeOptions options;
  };
  std::optional<Serving> serving_;
  std::uint64_t identity_ = 0;
  /// Only in a job that outlives lost ranks.
  std::shared_ptr<Fallbacks> fallbacks_;

  /// Makes versions one at a time, and guards what follows.
  std::recursive_mutex write_mutex_;
  bool in_call_ = false;
  Compactor compactor_;
  LastShards last_shards_;
  /// Whether commits keep the pushed values that they replace, for the steps of the next push.
  bool keeps_bases_ = false;
  /// The rank whose arena got the last push for this rank's domain.
  int holder_ = -1;
  int purges_due_ = 0;
};

}  // namespace repliq::detail
