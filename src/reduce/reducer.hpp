#pragma once

#include <cstddef>
#include <memory>

#include "group/fabric.hpp"
#include "reduce/inputs.hpp"
#include "reduce/plan.hpp"

namespace repliq::detail {

/// One way to carry out a context's reductions. It keeps its lists from one to the next.
class Reducer {
 public:
  virtual ~Reducer() = default;
  /// Takes all the memory that the inputs need, so that nothing is left to fail on one rank alone,
  /// and says in this rank's `offers` where the others will find it.
  virtual void prepare(std::size_t gpu_bucket_bytes, std::span<Offer> offers) = 0;
  /// Returns when this rank's working copies have the result.
  virtual void run(Call& call, const ReductionPlan& plan) = 0;
};

/// The reducer that adds up on the host, in shared memory and through the endpoint. GPUs go through
/// pinned memory.
class HostReducer : public Reducer {
 public:
  /// Before run: adds up the integers, writes nothing, and throws an AgreedError if they overflow.
  virtual void rehearse(Call& call, const ReductionPlan& plan) = 0;
};

/// For floats, with NCCL, or on the one GPU that a job has.
std::unique_ptr<Reducer> make_gpu_reducer(const ReductionInputs& inputs, Fabric& fabric);
std::unique_ptr<HostReducer> make_host_reducer(const ReductionInputs& inputs, Group& group,
                                               bool integers_only);

}  // namespace repliq::detail
