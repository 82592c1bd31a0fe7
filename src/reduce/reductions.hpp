#pragma once

#include <memory>
#include <span>

#include "reduce/reducer.hpp"

namespace repliq::detail {

/// A group's averages and sums, one at a time. It keeps all that one needs for the next, so that
/// a warm step allocates nothing.
class Reductions final : private Group::BackgroundCall {
 public:
  Reductions(LocalState& local, Group& group);

  /// Collective.
  void run(std::span<const Contribution> contributions, Operation operation);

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
  void reduce(Call& call, std::size_t gpu_bucket_bytes);

  LocalState& local_;
  Group& group_;
  ReductionInputs inputs_;
  Operation operation_ = Operation::average;
  std::shared_ptr<ReductionPlan> plan_;
  /// Null where the host adds up everything. Otherwise it takes the floats, and the host the rest.
  std::unique_ptr<Reducer> on_gpus_;
  std::unique_ptr<HostReducer> on_host_;
};

}  // namespace repliq::detail
