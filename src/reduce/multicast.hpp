#pragma once

#include <atomic>
#include <memory>
#include <span>

#include <repliq/multicast.hpp>

#include "reduce/reducer.hpp"

namespace repliq::detail {

/// One multicast. It is two collective calls: the ranks agree, which is all that can fail short of
/// a FatalError, and then the payload moves.
class MulticastState {
 public:
  /// Collective: the first call.
  MulticastState(std::shared_ptr<LocalState> local, std::shared_ptr<Group> group,
                 std::span<const Contribution> contributions, MulticastRole role);
  ~MulticastState();
  MulticastState(const MulticastState&) = delete;
  MulticastState& operator=(const MulticastState&) = delete;

  /// The second call, on this thread or on another.
  void run();
  void start();
  void wait();

 private:
  void agree(Call& call);
  void transfer(Call& call);
  void join();

  const std::shared_ptr<LocalState> local_;
  const std::shared_ptr<Group> group_;
  const MulticastRole role_;
  ReductionInputs inputs_;
  ReductionPlans plans_;
  const ReductionPlan* plan_ = nullptr;
  /// One of these two is null.
  std::unique_ptr<GpuReducer> on_gpus_;
  std::unique_ptr<HostMulticaster> on_host_;
  std::atomic<bool> is_started_ = false;
  std::atomic<bool> has_succeeded_ = false;
};

}  // namespace repliq::detail
