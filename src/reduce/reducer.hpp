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
  /// and says in this rank's `offers` where the others will find it. Returns the first device's
  /// buckets.
  virtual const Buckets& prepare(const Call& call, Operation operation,
                                 std::span<Offer> offers) = 0;
};

/// The reducer that adds up on the host, in shared memory and through the endpoint. GPUs go through
/// pinned memory.
class HostReducer : public Reducer {
 public:
  /// Before run: adds up the integers, writes nothing, and throws an AgreedError if they overflow.
  virtual void rehearse(Call& call, const ReductionPlan& plan) = 0;
  /// Returns when this rank's working copies have the result.
  virtual void run(Call& call, const ReductionPlan& plan) = 0;
  /// Whether other ranks may still be reading this one's memory then, until they have all agreed.
  virtual bool needs_barrier() const noexcept = 0;
};

/// Carries out one multicast where there is no NCCL, by the same ways as a HostReducer.
class HostMulticaster : public Reducer {
 public:
  /// Returns when this rank has done its part. Others may read its memory until all have agreed.
  virtual void run(Call& call, const ReductionPlan& plan) = 0;
};

/// The reducer for floats, with NCCL, or on the one GPU that a job has.
class GpuReducer : public Reducer {
 public:
  /// Queues the reduction. Next comes one of the three ways to end it.
  virtual void enqueue(Call& call, const ReductionPlan& plan) = 0;
  virtual void wait(Call& call) = 0;
  /// Leaves it to the watchdog, and sets `ends` to its end on each device.
  virtual void detach(Call& call, std::vector<Event>& ends) = 0;
  virtual void abort() noexcept = 0;
};

std::unique_ptr<GpuReducer> make_gpu_reducer(const ReductionInputs& inputs, Fabric& fabric);
std::unique_ptr<HostReducer> make_host_reducer(const ReductionInputs& inputs, Group& group,
                                               bool integers_only);
std::unique_ptr<HostMulticaster> make_host_multicaster(const ReductionInputs& inputs, Group& group);

}  // namespace repliq::detail
