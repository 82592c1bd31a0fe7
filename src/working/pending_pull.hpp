#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include <repliq/working_copy.hpp>

#include "replication/residency.hpp"
#include "working/state.hpp"

namespace repliq::detail {

/// One pull: what it is to write, and the fetching of that.
class PendingPull {
 public:
  /// Throws if the version does not fit the working copy.
  PendingPull(std::shared_ptr<WorkingState> copy, std::shared_ptr<Replicator> replicator,
              VersionRef version, const PullOptions& options);
  ~PendingPull() { cancelled_ = true; }

  bool done() const;
  std::uint64_t apply(Stream stream);

 private:
  /// A buffer's distinct values in the version. There are several only under tied names, and none
  /// only under unsaved ones.
  Revisions values_for(const WorkingState::Buffer& buffer) const;
  /// For each buffer, whether it is to be written.
  std::vector<bool> find_stale() const;
  /// Fetches a few at a time into stand-ins on the GPU, and moves them on from there.
  void stage_on_host(const Revisions& absent);
  Array staged(const Revision& revision, Stream stream) const;
  void require_equal(const Revisions& tied) const;
  void require_consistent(const Overlap& overlap) const;

  std::shared_ptr<WorkingState> copy_;
  std::shared_ptr<Replicator> replicator_;
  LocalState& local_;
  VersionRef version_;
  PullOptions options_;
  std::size_t replica_;
  std::uint64_t exchanges_;
  /// For each buffer.
  std::vector<Revisions> values_;
  std::shared_ptr<FetchOrder> order_;
  std::map<const Revision*, Array> on_host_;
  std::atomic<bool> cancelled_ = false;
  /// Runs stage_on_host. It is last, so that it has finished before the rest is destroyed.
  std::optional<Task> background_;
};

}  // namespace repliq::detail
