#include <algorithm>
#include <bit>

#include "reduce/reducer.hpp"
#include "reduce/weighted_sum.hpp"

namespace repliq::detail {
namespace {

/// Each GPU adds up its own logical devices, NCCL adds up the GPUs in place, and the result is
/// copied back out. A GPU does it all on one stream, so the slots of lent arrays need no events.
class GpuReducer final : public Reducer {
 public:
  GpuReducer(const ReductionInputs& inputs, Fabric& fabric)
      : inputs_(inputs),
        backend_(inputs.local().backend()),
        sums_(fabric.transport->gpu_sums()),
        buffers_(backend_.devices().size()) {
    for (const Device device : backend_.devices()) {
      auto gpu = std::ranges::find(gpus_, device.ordinal(),
                                   [](const Gpu& each) { return each.queue.device.ordinal(); });
      if (gpu == gpus_.end()) gpu = gpus_.insert(gpu, {backend_.queue(device, Lane::collective)});
      gpu->devices.push_back(device.index());
    }
  }

  void prepare(std::size_t gpu_bucket_bytes, std::span<Offer> /*offers*/) override {
    buckets_.clear();
    for (const ReductionInputs::Member& member : inputs_.members())
      buckets_.push_back(&member.copy->buckets(gpu_bucket_bytes));
  }

  void run(Call& call, const ReductionPlan& plan) override {
    const GpuLinks::Turn turn = sums_ != nullptr ? sums_->wait_for_turn(call) : nullptr;
    std::optional<Meter::Use> use;
    if (sums_ != nullptr) use.emplace(inputs_.local().traffic().nccl);
    const Scaling scaling = scaling_for(plan);
    try {
      for (std::size_t index = 0; index < buckets_.front()->floats().size(); ++index) {
        const Bucket& bucket = buckets_.front()->all()[index];
        const Call::Subject subject(call, [&] { return inputs_.name_arrays_in(bucket); });
        wait(call, "an array to be marked ready", [&] { return inputs_.is_ready(bucket); });
        // A launch that waited for another rank's caller would hold up this rank's driver calls,
        // which that caller may in turn be waiting for.
        if (sums_ != nullptr && call.overlaps_caller()) call.agree();
        // A launch into a full stream blocks, where no deadline could be checked.
        constexpr std::size_t most_in_flight = 4;
        wait_for_buckets(call, most_in_flight - 1);
        for (const Gpu& gpu : gpus_) gather(gpu, index, plan.of(call.rank()), scaling);
        if (sums_ != nullptr) {
          sums_->all_reduce(call, buffers_, bucket.bytes, bucket.dtype, scaling.by_nccl);
          inputs_.local().traffic().nccl.count({1, bucket.bytes, bucket.bytes});
        }
        for (const Gpu& gpu : gpus_) hand_out(gpu, index, scaling);
      }
      wait_for_buckets(call, 0);
    } catch (...) {
      if (sums_ != nullptr) sums_->abort();
      throw;
    }
  }

 private:
  struct Gpu {
    Queue queue;
    std::vector<std::size_t> devices{};
  };

  struct Scaling {
    /// Whether NCCL divides, so that no kernel of ours is needed.
    bool by_nccl = false;
    /// What the terms are multiplied by, beside their factors, and their sum divided by.
    double fraction = 1;
    /// For the sum within one GPU.
    Bound bound = Bound::none;
  };

  std::byte* place(std::size_t device, std::size_t index) const {
    return buckets_[device]->on_device(buckets_[device]->all()[index]);
  }

  /// NCCL rounds at each step, so terms that add up to the largest finite value could overflow. A
  /// mean is therefore added up at a fraction of its size, unless its factor is a power of two.
  Scaling scaling_for(const ReductionPlan& plan) const {
    if (!plan.is_mean() || sums_ == nullptr) return {.bound = plan.rounding().bound};
    const std::size_t replicas = plan.replicas();
    const bool exact = plan.even_mean() && std::has_single_bit(replicas);
    if (exact) return {.by_nccl = replicas == sums_->gpus()};
    // For a plain mean, the fraction is the one that makes each factor a power of two.
    const double factor = 1 / static_cast<double>(plan.even_mean() ? std::bit_ceil(replicas) : 2);
    return {.fraction = plan.even_mean() ? factor * static_cast<double>(replicas) : factor};
  }

  /// Leaves the GPU's share in its first device's place.
  void gather(const Gpu& gpu, std::size_t index, std::span<const Offer> offers,
              const Scaling& scaling) {
    const std::size_t first = gpu.devices.front();
    const auto factor_of = [&](std::size_t device) {
      return offers[device].factor.of_floats * scaling.fraction;
    };
    sum_.clear();
    for (const std::size_t device : gpu.devices) {
      const Bucket& bucket = buckets_[device]->all()[index];
      inputs_.follow(device, bucket, gpu.queue);
      buckets_[device]->load(bucket, place(device, index), gpu.queue);
      sum_.add_source(place(device, index), {factor_of(device)});
    }
    buffers_[first] = place(first, index);
    if (scaling.by_nccl || (gpu.devices.size() == 1 && factor_of(first) == 1)) return;
    combine(gpu, index, scaling.bound);
  }

  /// Puts the sum of the sources in the place of the GPU's first device.
  void combine(const Gpu& gpu, std::size_t index, Bound bound) {
    const Bucket& bucket = buckets_.front()->all()[index];
    sum_.add_target(place(gpu.devices.front(), index));
    backend_.combine(
        sum_.job(bucket.dtype, bucket.dtype, bucket.bytes / element_bytes(bucket.dtype), bound),
        gpu.queue);
  }

  void hand_out(const Gpu& gpu, std::size_t index, const Scaling& scaling) {
    const std::byte* result = place(gpu.devices.front(), index);
    if (scaling.fraction != 1) {
      sum_.clear();
      sum_.add_source(result, {1 / scaling.fraction});
      combine(gpu, index, Bound::finite);
    }
    for (const std::size_t device : gpu.devices) {
      const Bucket& bucket = buckets_[device]->all()[index];
      buckets_[device]->store(bucket, result, gpu.queue);
      if (!bucket.pieces.empty() || place(device, index) == result) continue;
      backend_.copy(place(device, index), gpu.queue.device, {result, bucket.bytes},
                    gpu.queue.device, gpu.queue);
    }
    in_flight_.push_back(backend_.record(gpu.queue));
  }

  void wait_for_buckets(Call& call, std::size_t may_remain) {
    wait(call, "the GPUs to reduce a bucket", [&] {
      const auto pending = std::ranges::find_if_not(in_flight_, done);
      if (pending != in_flight_.begin()) call.note_work();
      in_flight_.erase(in_flight_.begin(), pending);
      return in_flight_.size() <= may_remain * gpus_.size();
    });
  }

  void wait(Call& call, std::string_view what, FunctionRef<bool()> done) {
    sums_ != nullptr ? sums_->wait(call, what, done) : call.wait(what, done);
  }

  const ReductionInputs& inputs_;
  Backend& backend_;
  GpuSums* sums_;
  /// For each device.
  std::vector<const Buckets*> buckets_;
  std::vector<std::byte*> buffers_;
  std::vector<Gpu> gpus_;
  WeightedSum sum_;
  std::vector<Event> in_flight_;
};

}  // namespace

std::unique_ptr<Reducer> make_gpu_reducer(const ReductionInputs& inputs, Fabric& fabric) {
  return std::make_unique<GpuReducer>(inputs, fabric);
}

}  // namespace repliq::detail
