#include <algorithm>
#include <bit>

#include "store/working/reducer.hpp"
#include "store/working/weighted_sum.hpp"

namespace repliq::detail {
namespace {

/// Each GPU adds up its own logical devices, NCCL adds up the GPUs in place, and the result is
/// copied back out. A GPU does it all on one stream, so the slots of lent arrays need no events.
class GpuReducer final : public Reducer {
 public:
  explicit GpuReducer(const Party& party)
      : party_(party),
        runtime_(party.runtime()),
        backend_(runtime_.backend()),
        sums_(runtime_.transport->gpu_sums()),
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
    for (const Party::Member& member : party_.members())
      buckets_.push_back(&member.copy->buckets(gpu_bucket_bytes));
  }

  void run(Call& call, const Terms& terms) override {
    const GpuLinks::Turn turn = sums_ != nullptr ? sums_->wait_for_turn(call) : nullptr;
    std::optional<Meter::Use> use;
    if (sums_ != nullptr) use.emplace(runtime_.traffic.nccl);
    const std::size_t replicas = terms.replicas();
    const bool nccl_may_divide = terms.even_mean() && sums_ != nullptr && replicas == sums_->gpus();
    try {
      for (std::size_t index = 0; index < buckets_.front()->all().size(); ++index) {
        const Bucket& bucket = buckets_.front()->all()[index];
        const Call::Subject subject(call, [&] { return party_.name_arrays_in(bucket); });
        wait(call, "an array to be marked ready", [&] { return party_.is_ready(bucket); });
        // A launch that waited for another rank's caller would hold up this rank's driver calls,
        // which that caller may in turn be waiting for.
        if (sums_ != nullptr && call.overlaps_caller()) call.agree();
        // A launch into a full stream blocks, where no deadline could be checked.
        constexpr std::size_t most_in_flight = 4;
        wait_for_buckets(call, most_in_flight - 1);
        // NCCL rounds 1/n to the dtype, which would bias a mean of halves.
        const bool divides =
            nccl_may_divide && (bits(bucket.dtype) > 16 || std::has_single_bit(replicas));
        for (const Gpu& gpu : gpus_)
          gather(gpu, index, divides ? nullptr : terms.of(call.rank()).data());
        if (sums_ != nullptr) {
          sums_->all_reduce(call, buffers_, bucket.bytes, bucket.dtype, divides);
          runtime_.traffic.nccl.count({1, bucket.bytes, bucket.bytes});
        }
        for (const Gpu& gpu : gpus_) hand_out(gpu, index);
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

  std::byte* place(std::size_t device, std::size_t index) const {
    return buckets_[device]->on_device(buckets_[device]->all()[index]);
  }

  /// Leaves the GPU's share in its first device's place. Without `offers` it is not scaled.
  void gather(const Gpu& gpu, std::size_t index, const Offer* offers) {
    const std::size_t first = gpu.devices.front();
    sum_.clear();
    for (const std::size_t device : gpu.devices) {
      const Bucket& bucket = buckets_[device]->all()[index];
      party_.follow(device, bucket, gpu.queue);
      buckets_[device]->load(bucket, place(device, index), gpu.queue);
      if (offers != nullptr) sum_.add_source(place(device, index), offers[device].factor);
    }
    sum_.add_target(buffers_[first] = place(first, index));
    if (offers == nullptr || (gpu.devices.size() == 1 && offers[first].factor == 1)) return;
    const Bucket& bucket = buckets_[first]->all()[index];
    backend_.combine(
        sum_.job(bucket.dtype, bucket.dtype, bucket.bytes / element_bytes(bucket.dtype)),
        gpu.queue);
  }

  void hand_out(const Gpu& gpu, std::size_t index) {
    const std::byte* result = place(gpu.devices.front(), index);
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

  const Party& party_;
  Runtime& runtime_;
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

std::unique_ptr<Reducer> make_gpu_reducer(const Party& party) {
  return std::make_unique<GpuReducer>(party);
}

}  // namespace repliq::detail
