#include <algorithm>
#include <bit>
#include <deque>

#include "group/watchdog.hpp"
#include "reduce/reducer.hpp"
#include "reduce/weighted_sum.hpp"

namespace repliq::detail {
namespace {

/// A bucket passes through three lanes of each GPU, so that NCCL never waits for a copy. The first
/// flattens and scales it, and adds up the GPU's logical devices. NCCL adds up the GPUs in place on
/// the second. The third copies the result back into the arrays.
class PipelinedReducer final : public GpuReducer {
 public:
  PipelinedReducer(const ReductionInputs& inputs, Fabric& fabric)
      : inputs_(inputs),
        backend_(inputs.local().backend()),
        nccl_(fabric.devices.transport->gpu_collectives()),
        buffers_(backend_.devices().size()) {
    for (const Device device : backend_.devices()) {
      auto gpu = std::ranges::find(gpus_, device.ordinal(),
                                   [](const Gpu& each) { return each.flatten.device.ordinal(); });
      if (gpu == gpus_.end()) {
        gpu = gpus_.insert(
            gpu, {backend_.queue(device, Lane::flatten), backend_.queue(device, Lane::collective),
                  backend_.queue(device, Lane::unflatten)});
      }
      gpu->devices.push_back(device.index());
    }
  }

  const Buckets& prepare(const Call& call, Operation operation, std::span<Offer>) override {
    // The first bucket cannot start before all its arrays are ready, so those that overlap the
    // caller are smaller.
    const bool may_overlap = call.overlaps_caller() || operation == Operation::multicast;
    const std::size_t bytes = call.fabric().bucket_bytes / (may_overlap ? 4 : 1);
    buckets_.clear();
    for (const ReductionInputs::Member& member : inputs_.members())
      buckets_.push_back(&member.copy->buckets(bytes, bucket_kind(operation)));
    return *buckets_.front();
  }

  void enqueue(Call& call, const ReductionPlan& plan) override {
    // Reductions that follow each other share the turn, which the watchdog holds for the last.
    turn_ = last_turn_.lock();
    if (!turn_ && nccl_ != nullptr) last_turn_ = turn_ = nccl_->wait_for_turn(call);
    for (Gpu& gpu : gpus_) gpu.end = nullptr;
    const double fraction = fraction_for(plan);
    for (const Bucket& bucket : buckets_.front()->floats()) {
      const Call::Subject subject(call, [&] { return inputs_.name_arrays_in(bucket); });
      wait_until(call, "an array to be marked ready", [&] { return inputs_.is_ready(bucket); });
      call.note_work();
      // NCCL connects at the first launch of each kind, which then waits for every rank. That would
      // hold up this rank's driver calls, which another rank's caller may in turn be waiting for.
      if (nccl_ != nullptr && call.overlaps_caller() && !plan.is_warm()) call.agree();
      // A launch into a full stream blocks, where no deadline could be checked.
      constexpr std::size_t most_in_flight = 128;
      if (in_flight_.size() >= most_in_flight * gpus_.size())
        wait_for_buckets(call, most_in_flight - 1);

      for (const Gpu& gpu : gpus_) flatten(gpu, bucket.position, plan, call.rank(), fraction);
      if (nccl_ != nullptr) launch_nccl(call, plan, bucket);
      for (Gpu& gpu : gpus_) unflatten(gpu, bucket.position, plan.of(call.rank()), fraction);
    }
  }

  void wait(Call& call) override {
    wait_for_buckets(call, 0);
    turn_ = nullptr;
  }

  void detach(Call& call, std::vector<Event>& ends) override {
    ends.resize(buffers_.size());
    for (const Gpu& gpu : gpus_) {
      for (const std::size_t device : gpu.devices) ends[device] = gpu.end;
    }
    std::vector<std::shared_ptr<std::atomic<bool>>> validities;
    for (std::size_t device = 0; const ReductionInputs::Member& member : inputs_.members()) {
      member.copy->hold_until(ends[device++]);
      validities.push_back(member.copy->valid);
    }
    if (nccl_ == nullptr) return;
    call.group().watchdog().watch({std::string(call.description()), inputs_.ends_of_work(), ends,
                                   std::move(turn_), [validities = std::move(validities)] {
                                     for (const auto& valid : validities) *valid = false;
                                   }});
  }

  void abort() noexcept override {
    if (nccl_ != nullptr) nccl_->abort();
    turn_ = nullptr;
  }

 private:
  struct Gpu {
    Queue flatten;
    Queue collective;
    Queue unflatten;
    std::vector<std::size_t> devices{};
    /// That of the last bucket.
    Event end = nullptr;
  };

  std::byte* place(std::size_t device, std::size_t index) const {
    return buckets_[device]->on_device(buckets_[device]->all()[index]);
  }

  /// NCCL rounds at each step, so terms that add up to the largest finite value could overflow. A
  /// mean is therefore added up at a fraction of its size, unless its factor is a power of two.
  double fraction_for(const ReductionPlan& plan) const {
    if (!plan.is_mean() || nccl_ == nullptr) return 1;
    // For a plain mean, the fraction is the one that makes each factor a power of two.
    const auto replicas = static_cast<double>(plan.replicas());
    return plan.even_mean() ? replicas / static_cast<double>(std::bit_ceil(plan.replicas())) : 0.5;
  }

  /// Leaves the GPU's share in its first device's place.
  void flatten(const Gpu& gpu, std::size_t index, const ReductionPlan& plan, int rank,
               double fraction) {
    const bool combines = gpu.devices.size() > 1 && !plan.is_copy();
    sum_.clear();
    for (const std::size_t device : gpu.devices) {
      const Bucket& bucket = buckets_[device]->all()[index];
      const double factor = plan.of(rank)[device].factor.of_floats * fraction;
      inputs_.follow(device, bucket, gpu.flatten);
      backend_.order_after(gpu.flatten, buckets_[device]->last_use_of_slot(bucket));
      if (!plan.is_copy() || (factor != 0 && plan.source_of(bucket) == rank))
        buckets_[device]->load(bucket, place(device, index), gpu.flatten, combines ? 1 : factor);
      sum_.add_source(place(device, index), {factor});
    }
    buffers_[gpu.devices.front()] = place(gpu.devices.front(), index);
    if (combines) {
      const Bucket& bucket = buckets_.front()->all()[index];
      sum_.add_target(place(gpu.devices.front(), index));
      const Bound bound = nccl_ == nullptr ? plan.rounding().bound : Bound::none;
      backend_.combine(
          sum_.job(bucket.dtype, bucket.dtype, bucket.bytes / element_bytes(bucket.dtype), bound),
          gpu.flatten);
    }
    backend_.order_after(gpu.collective, backend_.record(gpu.flatten));
  }

  void launch_nccl(Call& call, const ReductionPlan& plan, const Bucket& bucket) {
    Meter& meter = inputs_.local().traffic().nccl;
    const Meter::Use use(meter);
    if (!plan.is_copy()) {
      nccl_->all_reduce(call, buffers_, bucket.bytes, bucket.dtype);
      return meter.count({1, bucket.bytes, bucket.bytes});
    }
    const int root = plan.source_of(bucket);
    nccl_->broadcast(call, buffers_, bucket.bytes, root);
    meter.count(
        {1, root == call.rank() ? bucket.bytes : 0, root == call.rank() ? 0 : bucket.bytes});
  }

  void unflatten(Gpu& gpu, std::size_t index, std::span<const Offer> offers, double fraction) {
    backend_.order_after(gpu.unflatten, backend_.record(gpu.collective));
    // The first device comes last, since it may scale the result where it lies.
    for (auto device = gpu.devices.rbegin(); device != gpu.devices.rend(); ++device) {
      if (!offers[*device].is_target) continue;
      buckets_[*device]->store(buckets_[*device]->all()[index], place(gpu.devices.front(), index),
                               gpu.unflatten, 1 / fraction);
    }
    gpu.end = in_flight_.emplace_back(backend_.record(gpu.unflatten));
    for (const std::size_t device : gpu.devices)
      buckets_[device]->last_use_of_slot(buckets_[device]->all()[index]) = gpu.end;
  }

  void wait_for_buckets(Call& call, std::size_t may_remain) {
    wait_until(call, "the GPUs to reduce a bucket", [&] {
      const auto pending = std::ranges::find_if_not(in_flight_, done);
      if (pending != in_flight_.begin()) call.note_work();
      in_flight_.erase(in_flight_.begin(), pending);
      return in_flight_.size() <= may_remain * gpus_.size();
    });
  }

  void wait_until(Call& call, std::string_view what, FunctionRef<bool()> done) {
    nccl_ != nullptr ? nccl_->wait(call, what, done) : call.wait(what, done);
  }

  const ReductionInputs& inputs_;
  Backend& backend_;
  /// Null in a job of one GPU.
  GpuCollectives* nccl_;
  /// For each device.
  std::vector<Buckets*> buckets_;
  std::vector<std::byte*> buffers_;
  std::vector<Gpu> gpus_;
  WeightedSum sum_;
  /// The ends of the buckets that may still be queued, of earlier reductions too.
  std::deque<Event> in_flight_;
  GpuLinks::Turn turn_;
  std::weak_ptr<void> last_turn_;
};

}  // namespace

std::unique_ptr<GpuReducer> make_gpu_reducer(const ReductionInputs& inputs, Fabric& fabric) {
  return std::make_unique<PipelinedReducer>(inputs, fabric);
}

}  // namespace repliq::detail
