#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <unordered_set>

#include <repliq/report.hpp>
#include <repliq/store.hpp>

#include "store/draft.hpp"
#include "store/manifest.hpp"
#include "store/runtime.hpp"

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

/// One rank's side of a store: its newest version, and how that changes.
class StoreState {
 public:
  /// Collective.
  StoreState(std::shared_ptr<Runtime> runtime, std::string_view name, const StoreOptions& options);

  const std::shared_ptr<Runtime>& runtime() const noexcept { return runtime_; }
  const std::string& name() const noexcept { return name_; }
  int writer() const noexcept { return writer_; }
  void require_writer() const;

  VersionRef head() const {
    const std::shared_lock lock(head_mutex_);
    return head_;
  }

  std::uint64_t commit(Draft& draft);

  /// Runs a collective call on this store, named by its `action`, such as "sync". Commits wait
  /// for its `body`, but not for the `rest`.
  void run(std::string_view action, const std::function<void(Call&)>& body,
           const std::function<void(Call&)>& rest = {});
  // The steps of such a call.
  SyncReport sync(Call& call);
  SyncReport publish(Call& call, const Publication& publication);
  void hand_over(Call& call, int rank);

 private:
  void require_rank(int rank, std::string_view role) const;
  bool others_are_behind(Call& call);
  /// Makes the root's `proposal` every rank's head.
  SyncReport spread(Call& call, const Publication& publication, const Proposal& proposal);
  void install(VersionRef version) noexcept;

  std::shared_ptr<Runtime> runtime_;
  std::string name_;
  std::string label_;
  std::atomic<int> writer_;

  /// Held by readers for a lookup, and by the writer for a swap.
  mutable std::shared_mutex head_mutex_;
  VersionRef head_ = std::make_shared<Version>();

  /// Guards the rest, and makes versions one at a time.
  std::recursive_mutex write_mutex_;
  bool in_call_ = false;
  /// The version that every rank has, and the names that were erased after it.
  std::uint64_t synced_ = 0;
  std::unordered_set<std::string> erased_;
  PackDirectory directory_;
  /// The rank whose arena got the last shipment for this rank's group.
  int holder_ = -1;
};

}  // namespace repliq::detail
