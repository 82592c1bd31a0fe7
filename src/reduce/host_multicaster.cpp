#include <algorithm>
#include <atomic>
#include <deque>

#include "reduce/reducer.hpp"

namespace repliq::detail {
namespace {

/// How many buckets a rank's ring holds.
constexpr std::size_t ring_slots = 16;

/// The head of a ring: the position of the first bucket that its rank has not got through. A source
/// is through with one when it is in the ring, and a target when it is in the arrays.
using Progress = std::atomic<std::size_t>;
constexpr std::size_t head_bytes = block_alignment;

/// Each source copies its buckets into a ring. The targets in its domain read them there, and the
/// others get them through the endpoint, into rings of their own.
class RingMulticaster final : public HostMulticaster {
 public:
  RingMulticaster(const ReductionInputs& inputs, Group& group)
      : inputs_(inputs),
        local_(inputs.local()),
        backend_(local_.backend()),
        group_(group),
        fabric_(group.fabric()),
        domain_(fabric_.devices.topology.domain(group.rank())) {}

  const Buckets& prepare(const Call&, Operation, std::span<Offer> offers) override {
    for (const ReductionInputs::Member& member : inputs_.members())
      buckets_.push_back(&member.copy->buckets(fabric_.chunk_bytes / 4, BucketKind::staged_bytes));
    CachingAllocator& allocator =
        backend_.is_host() ? local_.pools->host_replicas() : local_.pools->pinned();
    const bool has_slots =
        offers[0].is_target ? std::ssize(domain_) < group_.ranks() : offers[0].factor.of_floats > 0;
    *ring_ = allocator.allocate(head_bytes + (has_slots ? ring_slots * buckets_[0]->room() : 0));
    progress_ = new (ring_->data()) Progress(0);
    if (domain_.size() > 1) offers[0].start = fabric_.shared.own->offset_of(ring_->data());
    return *buckets_.front();
  }

  void run(Call& call, const ReductionPlan& plan) override {
    plan_ = &plan;
    call.keep(ring_);
    const auto source = std::ranges::find(plan.sources(), group_.rank());
    const bool is_source = source != plan.sources().end();
    if (!is_source && !plan.of(group_.rank())[0].is_target) return;
    stride_ = is_source ? plan.sources().size() : 1;
    first_ = is_source ? source - plan.sources().begin() : 0;
    for (int rank = 0; is_source && rank < group_.ranks(); ++rank) {
      if (plan.of(rank)[0].is_target)
        (is_near(rank) ? near_targets_ : far_targets_).push_back(rank);
    }

    std::optional<Meter::Use> shared_memory;
    std::optional<Meter::Use> network;
    if (domain_.size() > 1) shared_memory.emplace(local_.traffic().shared_memory);
    if (std::ssize(domain_) < group_.ranks()) network.emplace(fabric_.network);
    const Call::Subject subject(call, [&] { return inputs_.name_arrays_in(bucket(ended_)); });
    call.wait(is_source ? "the targets" : "the sources", [&] {
      const auto step = [&] { return is_source ? send() || load() : store() || receive(); };
      int steps = 0;
      for (; steps < 256 && (end(is_source) || step()); ++steps) call.note_work();
      // A rank that only yielded would keep its core from a peer that has to share another.
      if (steps == 0 && !network) std::this_thread::sleep_for(std::chrono::microseconds(20));
      return !exists(ended_);
    });
  }

 private:
  /// A bucket between its first stage and its end.
  struct InFlight {
    std::vector<Request> requests;
    std::vector<Event> copies;

    bool is_idle() {
      return std::ranges::all_of(requests, &Request::test) && std::ranges::all_of(copies, done);
    }
  };

  // A rank's `index` counts the buckets that it handles, which for a source is only its share.
  std::size_t position(std::size_t index) const { return first_ + index * stride_; }
  bool exists(std::size_t index) const { return position(index) < buckets_[0]->all().size(); }
  const Bucket& bucket(std::size_t index, std::size_t device = 0) const {
    return buckets_[device]->all()[position(index)];
  }
  bool can_begin() const { return exists(begun_) && begun_ < ended_ + ring_slots; }

  bool is_near(int rank) const { return std::ranges::binary_search(domain_, rank); }
  std::byte* ring_of(int near_rank) const {
    return fabric_.arena_of(near_rank).writable(plan_->of(near_rank)[0].start);
  }
  std::byte* slot_in(std::byte* ring, std::size_t index) const {
    return ring + head_bytes + index % ring_slots * buckets_[0]->room();
  }
  bool is_through(int near_rank, std::size_t index) const {
    return reinterpret_cast<Progress*>(ring_of(near_rank))->load(std::memory_order_acquire) >
           position(index);
  }
  void note_through(std::size_t index) {
    progress_->store(position(index) + 1, std::memory_order_release);
  }
  Queue lane(std::size_t device) const {
    return backend_.queue(backend_.devices()[device], Lane::collective);
  }

  // The stages. Each takes one step if it can, and says whether it did. A source loads, sends and
  // ends a bucket, and a target receives, stores and ends it.

  bool load() {
    if (!can_begin()) return false;
    const Bucket& next = bucket(begun_);
    const Queue queue = lane(0);
    std::byte* slot = slot_in(ring_->data(), begun_++);
    std::byte* flattened = backend_.is_host() ? slot : buckets_[0]->on_device(next);
    inputs_.follow(0, next, queue);
    buckets_[0]->load(next, flattened, queue);
    if (flattened != slot) backend_.copy(slot, {}, {flattened, next.bytes}, queue.device, queue);
    in_flight_.push_back({{}, {backend_.record(queue)}});
    return true;
  }

  bool send() {
    if (passed_ == begun_ || !in_flight_[passed_ - ended_].is_idle()) return false;
    const ConstBytes bytes(slot_in(ring_->data(), passed_), bucket(passed_).bytes);
    for (const int target : far_targets_) {
      in_flight_[passed_ - ended_].requests.push_back(
          group_.endpoint().send(bytes, target, Tag::payload));
      fabric_.network.count({.transfers = 1, .bytes_sent = bytes.size()});
    }
    note_through(passed_++);
    return true;
  }

  bool receive() {
    if (!can_begin()) return false;
    InFlight& next = in_flight_.emplace_back();
    if (const int source = plan_->source_of(bucket(begun_)); !is_near(source)) {
      const Bytes slot(slot_in(ring_->data(), begun_), bucket(begun_).bytes);
      next.requests.push_back(group_.endpoint().receive(slot, source, Tag::payload));
      fabric_.network.count({.bytes_received = slot.size()});
    }
    ++begun_;
    return true;
  }

  bool store() {
    if (passed_ == begun_) return false;
    InFlight& next = in_flight_[passed_ - ended_];
    const int source = plan_->source_of(bucket(passed_));
    if (is_near(source) ? !is_through(source, passed_) : !next.is_idle()) return false;
    std::byte* slot = is_near(source) ? slot_in(ring_of(source), passed_ / plan_->sources().size())
                                      : slot_in(ring_->data(), passed_);
    if (is_near(source)) local_.traffic().shared_memory.count({1, 0, bucket(passed_).bytes});
    for (std::size_t device = 0; device < buckets_.size(); ++device) {
      const Bucket& own = bucket(passed_, device);
      const Queue queue = lane(device);
      std::byte* flattened = backend_.is_host() ? slot : buckets_[device]->on_device(own);
      inputs_.follow(device, own, queue);
      if (flattened != slot) backend_.copy(flattened, queue.device, {slot, own.bytes}, {}, queue);
      buckets_[device]->store(own, flattened, queue);
      next.copies.push_back(backend_.record(queue));
    }
    ++passed_;
    return true;
  }

  bool end(bool is_source) {
    const auto has_read = [&](int target) { return is_through(target, ended_); };
    if (ended_ == passed_ || !in_flight_.front().is_idle() ||
        !std::ranges::all_of(near_targets_, has_read))
      return false;
    if (!is_source) note_through(ended_);
    in_flight_.pop_front();
    ++ended_;
    return true;
  }

  const ReductionInputs& inputs_;
  LocalState& local_;
  Backend& backend_;
  Group& group_;
  Fabric& fabric_;
  const std::vector<int> domain_;
  /// For each of this rank's devices.
  std::vector<const Buckets*> buckets_;
  const std::shared_ptr<Block> ring_ = std::make_shared<Block>();
  Progress* progress_ = nullptr;

  const ReductionPlan* plan_ = nullptr;
  /// For a source: the targets in its domain, and the others.
  std::vector<int> near_targets_;
  std::vector<int> far_targets_;
  std::size_t first_ = 0;
  std::size_t stride_ = 1;
  // How many of its buckets this rank has taken through each of its three stages.
  std::size_t begun_ = 0;
  std::size_t passed_ = 0;
  std::size_t ended_ = 0;
  std::deque<InFlight> in_flight_;
};

}  // namespace

std::unique_ptr<HostMulticaster> make_host_multicaster(const ReductionInputs& inputs,
                                                       Group& group) {
  return std::make_unique<RingMulticaster>(inputs, group);
}

}  // namespace repliq::detail
