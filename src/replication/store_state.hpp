#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include <repliq/report.hpp>
#include <repliq/store.hpp>

#include "model/draft.hpp"
#include "model/head.hpp"
#include "replication/replicator.hpp"

namespace repliq::detail {

/// A collective change, which moves the writer's role to its root.
struct Publication {
  int root = 0;
  /// Runs on the root.
  std::function<void(Draft&)> write{};
  /// Runs on the other ranks, on the version to come, before any payload moves.
  std::function<void(const Version&)> check{};
  Progress progress{};
};

/// One rank's side of a store: its newest version, and how that changes. Each mode is a subclass.
class StoreState {
 public:
  /// Collective.
  static std::shared_ptr<StoreState> make(std::shared_ptr<Replicator> replicator,
                                          std::string_view name, const StoreOptions& options);
  virtual ~StoreState() = default;

  const std::shared_ptr<Replicator>& replicator() const noexcept { return replicator_; }
  LocalState& local() const noexcept { return local_; }
  Group& group() const noexcept { return *replicator_->group; }
  const std::string& name() const noexcept { return name_; }
  const StoreOptions& options() const noexcept { return options_; }
  const Head& head() const noexcept { return *head_; }
  int writer() const noexcept { return writer_; }
  void require_writer() const;
  /// For a lazy store's reader that looks for new versions: makes the job fail if the writer has
  /// stopped answering. Says whether this rank is such a reader.
  bool ask_after_writer() const noexcept;
  /// The same, and throws if the job has failed, as no newer version can come then.
  void require_live_writer() const;

  std::unique_ptr<Draft> new_draft() const;
  std::uint64_t commit(Draft& draft);

  /// Runs a collective call on this store, named by its `action`, such as "sync". Commits wait
  /// for its `body`, but not for the `rest`.
  void run(std::string_view action, const std::function<void(Call&)>& body,
           const std::function<void(Call&)>& rest = {});

  // The steps of such a call.

  struct Synced {
    SyncReport report;
    /// The same on every rank, though the head may have moved on by the time the call returns.
    VersionRef version;
  };
  virtual Synced sync(Call& call) = 0;
  SyncReport publish(Call& call, const Publication& publication);
  void hand_over(Call& call, int rank);

 protected:
  StoreState(std::shared_ptr<Replicator> replicator, std::string_view name,
             const StoreOptions& options);

  /// Gets the packs of a local commit ready, before it waits for its turn.
  virtual void prepare(const Packs& packs) = 0;
  virtual void accept(Proposal proposal, const Packs& packs) = 0;
  /// Makes the root's sealed `draft` every rank's head.
  virtual SyncReport spread(Call& call, const Publication& publication, Draft& draft) = 0;
  /// Every rank has just synced.
  virtual void change_writer(int rank) { writer_ = rank; }

  const std::shared_ptr<Head>& shared_head() const noexcept { return head_; }
  /// The same on every rank.
  std::uint64_t id() const noexcept { return id_; }

 private:
  void require_rank(int rank, std::string_view role) const;

  std::shared_ptr<Replicator> replicator_;
  LocalState& local_;
  std::string name_;
  StoreOptions options_;
  std::uint64_t id_;
  std::atomic<int> writer_;
  std::shared_ptr<Head> head_ = std::make_shared<Head>(name_);
  /// Makes versions one at a time, and guards the subclasses.
  std::recursive_mutex write_mutex_;
  bool in_call_ = false;
};

}  // namespace repliq::detail
