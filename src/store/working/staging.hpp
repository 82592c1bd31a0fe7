#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include <repliq/working_copy.hpp>

#include "store/lazy/residency.hpp"
#include "store/working/state.hpp"

namespace repliq::detail {

/// One pull: what it is to write, and the fetching of that.
class Staging {
 public:
  /// Throws if the version does not fit the working copy.
  Staging(std::shared_ptr<WorkingState> copy, VersionRef version, const PullOptions& options);
  ~Staging();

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
  Runtime& runtime_;
  VersionRef version_;
  PullOptions options_;
  std::size_t replica_;
  std::uint64_t exchanges_;
  /// For each buffer.
  std::vector<Revisions> values_;
  std::shared_ptr<FetchOrder> order_;
  std::map<const Revision*, Array> on_host_;
  std::atomic<bool> cancelled_ = false;
  /// Last, so that it is waited for first.
  std::shared_future<void> background_;
};

}  // namespace repliq::detail
