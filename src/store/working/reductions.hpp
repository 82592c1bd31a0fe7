#pragma once

#include <memory>
#include <span>

#include "store/working/reducer.hpp"

namespace repliq::detail {

/// A context's averages and sums, one at a time. It keeps all that one needs for the next, so that
/// a warm step allocates nothing.
class Reductions final : private Job::Errand {
 public:
  explicit Reductions(Runtime& runtime);

  /// Collective.
  void run(std::span<const Contribution> contributions, Operation operation);

  /// The same on another thread, which takes arrays as the party marks them ready.
  void start(std::span<const Contribution> contributions, Operation operation);
  Party& party() noexcept { return party_; }
  /// Marks the rest ready, and waits until finish would not have to.
  void wait();
  /// Ends what start began, giving up on arrays that are not ready. Returns its error, or null.
  std::exception_ptr finish() noexcept;

 private:
  void carry_out(Call& call) override;
  void give_up() noexcept override { party_.abandon(); }
  void reduce(Call& call, std::size_t gpu_bucket_bytes);

  Runtime& runtime_;
  Party party_;
  Operation operation_ = Operation::average;
  std::shared_ptr<Terms> terms_;
  /// Null where the host adds up everything. Otherwise it takes the floats, and the host the rest.
  std::unique_ptr<Reducer> on_gpus_;
  std::unique_ptr<HostReducer> on_host_;
};

}  // namespace repliq::detail
