#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include <repliq/working_copy.hpp>

#include "replication/portions.hpp"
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
  /// Does all of a pull but the writing. Returns the buffers that are to be written.
  std::vector<std::size_t> wait();
  std::uint64_t apply(Stream stream);

 private:
  /// An array of the version, and where a buffer's elements of it lie.
  struct Value {
    const Revision* array;
    Portions portions;
  };
  using Values = std::vector<Value>;

  /// A buffer's distinct values in the version. There are several only under tied names, and none
  /// only under unsaved ones.
  Values values_for(const WorkingState::Buffer& buffer) const;
  /// For each buffer, whether it is to be written.
  std::vector<bool> find_stale() const;
  /// What their portions are of.
  Revisions sources_of(const std::vector<bool>& buffers) const;
  /// The replica that a value is copied from.
  std::size_t source_of(const Revision& value) const;
  /// Starts filling those replicas.
  std::shared_ptr<FetchOrder> order(const Revisions& values, bool urgent) const;
  /// Waits for the fetch, and pins what will be read in host memory.
  void pin_when_fetched(const Revisions& values);
  void wait_for_values(const Revisions& values);
  /// Work on `stream` will find it ready, and so will the host if it lies there.
  Array staged(std::size_t buffer, const Value& value, Stream stream) const;
  void write(const std::vector<std::size_t>& stale, Stream stream);
  void require_equal(std::size_t tied_buffer) const;
  void require_consistent(const Overlap& overlap) const;

  std::shared_ptr<WorkingState> copy_;
  std::shared_ptr<Replicator> replicator_;
  LocalState& local_;
  VersionRef version_;
  PullOptions options_;
  std::size_t replica_;
  std::uint64_t exchanges_;
  /// For each buffer.
  std::vector<Values> values_;
  std::shared_ptr<FetchOrder> order_;
  /// The size of what that brings into host memory.
  std::size_t host_bytes_ = 0;
  std::atomic<bool> cancelled_ = false;
  /// Runs pin_when_fetched. It is last, so that it has finished before the rest is destroyed.
  std::optional<Task> background_;
};

}  // namespace repliq::detail
