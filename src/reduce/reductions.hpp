#pragma once

#include <memory>
#include <span>

#include "reduce/reducer.hpp"

namespace repliq::detail {

/// A group's averages, sums and broadcasts of working copies, one at a time. It keeps all that one
/// needs for the next, so that a warm step allocates nothing.
class Reductions final : private Group::BackgroundCall {
 public:
  Reductions(LocalState& local, Group& group);

  /// Collective. `root` is for a broadcast.
  void run(std::span<const Contribution> contributions, Operation operation, int root = 0);

  /// The same on another thread, which takes arrays as they are marked ready in `inputs`.
  void start(std::span<const Contribution> contributions, Operation operation);
  Group& group() const noexcept { return group_; }
  ReductionInputs& inputs() noexcept { return inputs_; }
  /// Marks the rest ready, and waits until finish would not have to.
  void wait();
  /// Ends what start began, giving up on arrays that are not ready. Returns its error, or null.
  std::exception_ptr finish() noexcept;

 private:
  void run_in(Call& call) override;
  void give_up() noexcept override { inputs_.abandon(); }
  /// Takes this rank's memory, and fills in its offers.
  void prepare(Call& call, bool needs_host);
  void reduce(Call& call);
  const ReductionPlan& agree_on_plan(Call& call);
  /// After a fatal error, takes the working copies out of the other ranks' reach.
  void withdraw();
  /// Once the last bucket is done on the host, or queued on the GPUs.
  void conclude(Call& call, bool needs_host);
  /// On the caller's thread: puts its streams' later work after the reduction.
  void order_streams();

  LocalState& local_;
  Group& group_;
  ReductionInputs inputs_;
  Operation operation_ = Operation::average;
  std::vector<Offer> offers_;
  ReductionPlans plans_;
  /// For each device, the end of a reduction that is still queued.
  std::vector<Event> ends_;
  /// Null where the host adds up everything. Otherwise it takes the floats, and the host the rest.
  std::unique_ptr<GpuReducer> on_gpus_;
  std::unique_ptr<HostReducer> on_host_;
};

}  // namespace repliq::detail
