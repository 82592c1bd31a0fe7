#include <algorithm>
#include <atomic>

#include "reduce/exchange.hpp"
#include "reduce/reducer.hpp"

namespace repliq::detail {
namespace {

/// How many buckets a rank has got through each stage, in all its reductions. The rest of its
/// domain reads them.
struct Stages {
  std::atomic<std::size_t> filled = 0;
  std::atomic<std::size_t> reduced = 0;
  std::atomic<std::size_t> exchanged = 0;
};

/// The ranks of a domain share memory. Each adds up one shard of every bucket, over all their
/// working copies. If the domain is the whole job, it writes the result straight into them all.
/// Otherwise the domain's leader exchanges the sum, and each rank copies the result from there.
///
/// A slot is used again only when every rank has filled the next bucket for it, which each does
/// only after it has drained the last.
class ShardedReducer final : public HostReducer {
 public:
  ShardedReducer(const ReductionInputs& inputs, Group& group, bool integers_only)
      : inputs_(inputs),
        integers_only_(integers_only),
        local_(inputs.local()),
        group_(group),
        fabric_(group.fabric()),
        backend_(local_.backend()),
        leaders_(fabric_.devices.topology.leaders()),
        domain_(fabric_.devices.topology.domain(group_.rank())),
        exchanges_sums_(leaders_.size() > 1),
        is_leader_(domain_.front() == group_.rank()),
        window_(exchanges_sums_ ? 8 : 3) {
    for (std::size_t slot = 0; exchanges_sums_ && is_leader_ && slot < window_; ++slot)
      exchanges_.emplace_back(group_, leaders_);
    for (const int leader : leaders_) domains_.push_back(fabric_.devices.topology.domain(leader));
  }

  const Buckets& prepare(const Call& call, Operation operation, std::span<Offer> offers) override {
    // Small enough to stay in the cache, yet with a fair message for each other domain.
    const std::size_t bucket_bytes =
        std::min(fabric_.chunk_bytes / 4 * std::max<std::size_t>(leaders_.size(), 2), 16 * mib);
    for (Exchange& exchange : exchanges_) exchange.use_short_messages(call.overlaps_caller());
    buckets_.clear();
    for (const ReductionInputs::Member& member : inputs_.members())
      buckets_.push_back(&member.copy->buckets(bucket_bytes, bucket_kind(operation)));
    take_scratch();
    for (std::size_t device = 0; device < own_.size(); ++device) {
      offers[device].stages = expose(reinterpret_cast<std::byte*>(stages_));
      offers[device].exchange_slots = exchanges_.empty() ? 0 : expose(exchange_slots_);
      offers[device].start = expose(own_[device].start);
      offers[device].in_place = own_[device].in_place;
    }
    return *buckets_.front();
  }

  void rehearse(Call& call, const ReductionPlan& plan) override {
    pass(call, plan, &Buckets::integers, false);
    call.agree();
  }

  void run(Call& call, const ReductionPlan& plan) override {
    pass(call, plan, integers_only_ ? &Buckets::integers : &Buckets::all, true);
  }

  bool needs_barrier() const noexcept override {
    return exchanges_sums_ && fabric_.devices.topology.any_shared();
  }

 private:
  using Selection = std::span<const Bucket> (Buckets::*)() const noexcept;

  struct Replica {
    std::byte* start;
    bool in_place;
    Factor factor{};
  };

  void pass(Call& call, const ReductionPlan& plan, Selection selection, bool writes) {
    selection_ = selection;
    writes_ = writes;
    overflow_.reset();
    call.keep(stages_memory_);
    meet(plan);
    starts_filled_ = !call.overlaps_caller() && !exchanges_sums_ &&
                     std::ranges::all_of(replicas_, &Replica::in_place);
    filling_ = partials_sent_ = results_sent_ = draining_ = drained_ = 0;
    std::optional<Meter::Use> shared_memory;
    std::optional<Meter::Use> network;
    if (domain_.size() > 1) shared_memory.emplace(local_.traffic().shared_memory);
    if (!exchanges_.empty()) network.emplace(fabric_.network);
    const Call::Subject subject(call, [&] { return inputs_.name_arrays_in(selected()[drained_]); });
    call.wait("the other ranks' arrays, or its own to be marked ready", [&] {
      // Some steps at a time, since a pause after each would give the core away.
      for (int steps = 0; steps < 256 && (drain() || exchange() || reduce() || fill()); ++steps)
        call.note_work();
      return drained_ == selected().size();
    });
    earlier_buckets_ += selected().size();
    if (overflow_) call.attempt([&] { report(*overflow_); });
  }

  void report(const Overflow& overflow) const {
    const Bucket& bucket = *overflow.bucket;
    const std::size_t offset = bucket.offset + overflow.element * element_bytes(bucket.dtype);
    for (const std::size_t index : bucket.buffers) {
      const WorkingState::Buffer& buffer = inputs_.members().front().copy->buffers[index];
      if (offset < buffer.offset || offset >= buffer.offset + buffer.bytes) continue;
      reject("the sum of array {} does not fit its dtype, {}; give it a wider one",
             quote(buffer.names.front()), to_string(buffer.dtype));
    }
  }

  std::span<const Bucket> selected(std::size_t device = 0) const {
    return (buckets_[device]->*selection_)();
  }
  std::size_t room() const { return buckets_.front()->room(); }
  std::size_t exchange_bytes() const {
    return ExchangeSlot::bytes(*buckets_.front(), leaders_.size());
  }

  /// It has a leader's exchange slots, and then the rings.
  void take_scratch() {
    const auto in_place = [&](const ReductionInputs::Member& member) {
      return backend_.is_host() && member.copy->flat() != nullptr && !member.copy->is_withdrawn();
    };
    const auto& members = inputs_.members();
    const std::size_t rings_start = exchanges_.size() * exchange_bytes();
    const std::size_t rings = members.size() - std::ranges::count_if(members, in_place);
    uses_slots_ = rings > 0 || exchanges_sums_;
    CachingAllocator& allocator =
        backend_.is_host() ? local_.pools->host_replicas() : local_.pools->pinned();
    if (stages_ == nullptr) {
      // Only ranks on the host share memory.
      if (domain_.size() > 1) *stages_memory_ = allocator.allocate(sizeof(Stages));
      stages_ = domain_.size() > 1 ? new (stages_memory_->data()) Stages : &unshared_stages_;
    }
    Block& scratch = *members.front().copy->scratch;
    if (const std::size_t bytes = rings_start + rings * window_ * room(); scratch.size() < bytes)
      scratch = allocator.allocate(bytes);
    exchange_slots_ = scratch.data();
    own_.clear();
    std::byte* ring = scratch.data() + rings_start;
    for (const ReductionInputs::Member& member : members) {
      own_.push_back(
          {in_place(member) ? member.copy->flat() : std::exchange(ring, ring + window_ * room()),
           in_place(member)});
    }
  }

  std::uint64_t expose(const std::byte* own) const {
    return domain_.size() > 1 && own != nullptr ? fabric_.shared.own->offset_of(own) : 0;
  }

  void meet(const ReductionPlan& plan) {
    rounding_ = plan.rounding();
    // In a mean, each domain takes its own first, so that equal values stay equal at every step.
    factors_of_domains_.assign(domains_.size(), {0, 1});
    double own_factor = 1;
    for (std::size_t domain = 0; exchanges_sums_ && domain < domains_.size(); ++domain) {
      double& factor = factors_of_domains_[domain].of_floats;
      for (const int rank : domains_[domain]) {
        for (const Offer& offer : plan.of(rank)) factor += offer.factor.of_floats;
      }
      if (factor > 0 && !plan.is_mean()) factor = 1;
      if (domains_[domain] == domain_ && factor > 0) own_factor = factor;
    }
    own_offers_ = plan.of(group_.rank());

    domain_stages_.clear();
    replicas_.clear();
    for (const int rank : domain_) {
      const std::span<const Offer> offers = plan.of(rank);
      const bool self = rank == group_.rank();
      const auto reach = [&](std::uint64_t offset) {
        return fabric_.arena_of(rank).writable(offset);
      };
      domain_stages_.push_back(self ? stages_ : reinterpret_cast<Stages*>(reach(offers[0].stages)));
      for (std::size_t device = 0; device < offers.size(); ++device) {
        const Offer& offer = offers[device];
        replicas_.push_back({self ? own_[device].start : reach(offer.start),
                             offer.in_place,
                             {offer.factor.of_floats / own_factor, offer.factor.of_integers}});
      }
      if (!self && rank == domain_.front()) exchange_slots_ = reach(offers[0].exchange_slots);
      if (self) shard_ = domain_stages_.size() - 1;
    }
  }

  std::byte* place(const Replica& replica, std::size_t index) const {
    return replica.start + (replica.in_place ? selected()[index].offset : index % window_ * room());
  }
  ExchangeSlot exchange_slot(std::size_t index) const {
    return ExchangeSlot::at(exchange_slots_ + index % window_ * exchange_bytes(),
                            *buckets_.front());
  }
  /// How many buckets of this pass a counter has.
  std::size_t passed(const std::atomic<std::size_t>& counter) const {
    return counter.load(std::memory_order_acquire) - earlier_buckets_;
  }
  bool domain_has(std::atomic<std::size_t> Stages::*stage, std::size_t index) const {
    return std::ranges::all_of(domain_stages_,
                               [&](const Stages* other) { return passed(other->*stage) > index; });
  }
  /// A small bucket need not wait for the ranks that have no shard of it.
  bool is_reduced(std::size_t index) const {
    if (passed(stages_->reduced) <= index) return false;
    for (std::size_t part = 0; part < domain_.size(); ++part) {
      if (passed(domain_stages_[part]->reduced) <= index)
        return Shard(selected()[index], part, domain_.size()).count == 0;
    }
    return true;
  }
  Queue queue(std::size_t device, Lane lane) const {
    return backend_.queue(backend_.devices()[device], lane);
  }
  /// Says whether the oldest bucket's copies, one for each device, are done, and then forgets them.
  bool pop_finished(std::vector<Event>& copies) const {
    const auto end =
        copies.begin() + static_cast<std::ptrdiff_t>(std::min(own_.size(), copies.size()));
    if (copies.empty() || !std::all_of(copies.begin(), end, done)) return false;
    copies.erase(copies.begin(), end);
    return true;
  }

  // The stages. Each takes one step if it can, and says whether it did.

  bool fill() {
    if (pop_finished(fills_)) {
      stages_->filled.fetch_add(1, std::memory_order_release);
      return true;
    }
    if (filling_ == selected().size() || (uses_slots_ && filling_ == drained_ + window_) ||
        !inputs_.is_ready(selected()[filling_])) {
      return false;
    }
    for (std::size_t device = 0; device < own_.size(); ++device) {
      const Buckets& buckets = *buckets_[device];
      const Bucket& bucket = selected(device)[filling_];
      const Queue lane = queue(device, Lane::collective);
      std::byte* slot = place(own_[device], filling_);
      inputs_.follow(device, bucket, lane);
      const bool counts = inputs_.members()[device].weight > 0;
      if (counts) buckets.load(bucket, backend_.is_host() ? slot : buckets.on_device(bucket), lane);
      if (counts && !backend_.is_host())
        backend_.copy(slot, {}, {buckets.on_device(bucket), bucket.bytes}, lane.device, lane);
      fills_.push_back(backend_.record(lane));
    }
    ++filling_;
    return true;
  }

  bool reduce() {
    const std::size_t index = passed(stages_->reduced);
    if (starts_filled_ ? index >= passed(stages_->filled) : !domain_has(&Stages::filled, index))
      return false;
    const Bucket& bucket = selected()[index];
    const Shard shard(bucket, shard_, domain_.size());
    sum_.clear();
    for (const Replica& replica : replicas_) {
      std::byte* values = place(replica, index) + shard.first * element_bytes(bucket.dtype);
      sum_.add_source(values, replica.factor);
      if (!exchanges_sums_ && writes_) sum_.add_target(values);
    }
    if (exchanges_sums_)
      sum_.add_target(exchange_slot(index).partial + shard.first * partial_sum_bytes(bucket.dtype));
    using Form = WeightedSum::Form;
    if (const auto element =
            sum_.add_on_host(bucket.dtype, Form::plain,
                             exchanges_sums_ ? Form::partial : Form::plain, shard.count, rounding_))
      overflow_ = {&bucket, shard.first + *element};
    const std::size_t others = replicas_.size() - own_.size();
    local_.traffic().shared_memory.count(
        {others, 0, others * shard.count * element_bytes(bucket.dtype)});
    stages_->reduced.fetch_add(1, std::memory_order_release);
    return true;
  }

  bool exchange() {
    if (exchanges_.empty()) return false;
    const std::size_t oldest = passed(stages_->exchanged);
    if (oldest < results_sent_ && exchanges_[oldest % window_].finished()) {
      stages_->exchanged.fetch_add(1, std::memory_order_release);
      return true;
    }
    if (results_sent_ < partials_sent_ &&
        exchanges_[results_sent_ % window_].try_to_send_result(rounding_, overflow_)) {
      ++results_sent_;
      return true;
    }
    if (!domain_has(&Stages::reduced, partials_sent_)) return false;
    exchanges_[partials_sent_ % window_].send_partial(
        selected()[partials_sent_], exchange_slot(partials_sent_), factors_of_domains_);
    ++partials_sent_;
    return true;
  }

  bool drain() {
    if (pop_finished(drains_)) {
      ++drained_;
      return true;
    }
    const bool arrived = exchanges_sums_ ? passed(domain_stages_.front()->exchanged) > draining_
                                         : is_reduced(draining_);
    if (!arrived) return false;
    if (!writes_) {
      drained_ = ++draining_;
      return true;
    }
    for (std::size_t device = 0; device < own_.size(); ++device) {
      const Buckets& buckets = *buckets_[device];
      const Bucket& bucket = selected(device)[draining_];
      const Queue lane = queue(device, Lane::collective);
      std::byte* result =
          exchanges_sums_ ? exchange_slot(draining_).result : place(own_[device], draining_);
      if (own_offers_[device].is_target) {
        if (!backend_.is_host())
          backend_.copy(buckets.on_device(bucket), lane.device, {result, bucket.bytes}, {}, lane);
        buckets.store(bucket, backend_.is_host() ? result : buckets.on_device(bucket), lane);
      }
      drains_.push_back(backend_.record(lane));
    }
    ++draining_;
    return true;
  }

  const ReductionInputs& inputs_;
  const bool integers_only_;
  LocalState& local_;
  Group& group_;
  Fabric& fabric_;
  Backend& backend_;
  const std::vector<int> leaders_;
  const std::vector<int> domain_;
  std::vector<std::vector<int>> domains_;
  const bool exchanges_sums_;
  const bool is_leader_;
  /// How many buckets may be in slots at once.
  const std::size_t window_;
  bool uses_slots_ = false;
  Stages* stages_ = nullptr;
  /// They lie here if other ranks read them.
  std::shared_ptr<Block> stages_memory_ = std::make_shared<Block>();
  Stages unshared_stages_;
  /// What the stages counted when the running pass began. It is the same in the whole domain.
  std::size_t earlier_buckets_ = 0;

  // For each of this rank's devices.
  std::vector<const Buckets*> buckets_;
  std::vector<Replica> own_;
  // For the whole domain.
  std::vector<Stages*> domain_stages_;
  std::vector<Replica> replicas_;
  std::byte* exchange_slots_ = nullptr;
  std::size_t shard_ = 0;

  // For the pass that is running.
  Selection selection_ = &Buckets::all;
  bool writes_ = true;
  /// Whether every replica is in its place once its rank has agreed to the call.
  bool starts_filled_ = false;
  std::span<const Offer> own_offers_;
  WeightedSum::Rounding rounding_;
  std::vector<Factor> factors_of_domains_;
  std::optional<Overflow> overflow_;
  std::size_t filling_ = 0;
  std::size_t partials_sent_ = 0;
  std::size_t results_sent_ = 0;
  std::size_t draining_ = 0;
  std::size_t drained_ = 0;
  std::vector<Event> fills_;
  std::vector<Event> drains_;
  std::vector<Exchange> exchanges_;
  WeightedSum sum_;
};

}  // namespace

std::unique_ptr<HostReducer> make_host_reducer(const ReductionInputs& inputs, Group& group,
                                               bool integers_only) {
  return std::make_unique<ShardedReducer>(inputs, group, integers_only);
}

}  // namespace repliq::detail
