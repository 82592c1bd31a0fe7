#include <algorithm>
#include <bit>
#include <deque>

#include "store/working/reducer.hpp"
#include "store/working/weighted_sum.hpp"

namespace repliq::detail {
namespace {

/// Each GPU adds up its own logical devices, NCCL adds up the GPUs in place, and the result is
/// copied back out. A GPU does it all on one stream, so the slots of lent arrays need no events.
class GpuReducer final : public Reducer {
 public:
  GpuReducer(const Party& party, std::size_t bucket_bytes)
      : party_(party),
        runtime_(party.runtime()),
        backend_(runtime_.backend()),
        sums_(runtime_.transport->gpu_sums()),
        buffers_(backend_.devices().size()) {
    for (const Party::Member& member : party.members()) {
      buckets_.push_back(&member.copy->buckets(bucket_bytes));
      const Device device = member.copy->device;
      auto gpu = std::ranges::find(gpus_, device.ordinal(),
                                   [](const Gpu& each) { return each.queue.device.ordinal(); });
      if (gpu == gpus_.end()) gpu = gpus_.insert(gpu, {backend_.queue(device, Lane::collective)});
      gpu->devices.push_back(device.index());
    }
  }

  void run(Call& call, const Terms& terms) override {
    const GpuLinks::Turn turn = sums_ != nullptr ? sums_->wait_for_turn(call) : nullptr;
    std::size_t replicas = 0;
    for (const std::vector<double>& factors : terms.factors) replicas += factors.size();
    const bool nccl_may_divide = terms.even_mean && sums_ != nullptr && replicas == sums_->gpus();
    try {
      for (std::size_t index = 0; index < buckets_.front()->all().size(); ++index) {
        const Bucket& bucket = buckets_.front()->all()[index];
        wait(call, "an array to be marked ready", [&] { return party_.is_ready(bucket); });
        // A launch into a full stream blocks, where no deadline could be checked.
        constexpr std::size_t most_in_flight = 4;
        wait_for_buckets(call, most_in_flight - 1);
        // NCCL rounds 1/n to the dtype, which would bias a mean of halves.
        const bool divides =
            nccl_may_divide && (bits(bucket.dtype) > 16 || std::has_single_bit(replicas));
        for (const Gpu& gpu : gpus_)
          gather(gpu, index, divides ? nullptr : &terms.factors[call.rank()]);
        if (sums_ != nullptr) {
          sums_->all_reduce(call, buffers_, bucket.bytes, bucket.dtype, divides);
          ++runtime_.traffic.nccl_calls;
          runtime_.traffic.nccl_bytes += bucket.bytes;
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

  /// Leaves the GPU's share in its first device's place. Without `factors` it is not scaled.
  void gather(const Gpu& gpu, std::size_t index, const std::vector<double>* factors) {
    const std::size_t first = gpu.devices.front();
    sum_.clear();
    for (const std::size_t device : gpu.devices) {
      const Bucket& bucket = buckets_[device]->all()[index];
      party_.follow(device, bucket, gpu.queue);
      buckets_[device]->load(bucket, place(device, index), gpu.queue);
      if (factors != nullptr) sum_.add_source(place(device, index), (*factors)[device]);
    }
    sum_.add_target(buffers_[first] = place(first, index));
    if (factors == nullptr || (gpu.devices.size() == 1 && (*factors)[first] == 1)) return;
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
      for (; !in_flight_.empty() && done(in_flight_.front()); in_flight_.pop_front())
        call.note_work();
      return in_flight_.size() <= may_remain * gpus_.size();
    });
  }

  void wait(Call& call, std::string_view what, const std::function<bool()>& done) {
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
  std::deque<Event> in_flight_;
};

}  // namespace

std::unique_ptr<Reducer> make_gpu_reducer(const Party& party, std::size_t bucket_bytes) {
  return std::make_unique<GpuReducer>(party, bucket_bytes);
}

}  // namespace repliq::detail
