#include <algorithm>
#include <atomic>

#include "store/working/exchange.hpp"
#include "store/working/reducer.hpp"

namespace repliq::detail {
namespace {

/// How many buckets a rank has got through each stage. The rest of its group reads them.
struct alignas(block_alignment) Stages {
  std::atomic<std::size_t> filled = 0;
  std::atomic<std::size_t> reduced = 0;
  std::atomic<std::size_t> exchanged = 0;
};

/// The ranks of a group share memory. Each adds up one shard of every bucket, over all their
/// working copies. If the group is the whole job, it writes the result straight into them all.
/// Otherwise the group's leader exchanges the sum, and each rank copies the result from there.
///
/// A slot is used again only when every rank has filled the next bucket for it, which each does
/// only after it has drained the last.
class ShardedReducer final : public HostReducer {
 public:
  ShardedReducer(const Party& party, bool integers_only)
      : party_(party),
        integers_only_(integers_only),
        runtime_(party.runtime()),
        backend_(runtime_.backend()),
        leaders_(runtime_.topology.leaders()),
        group_(runtime_.topology.group(runtime_.rank())),
        exchanges_sums_(leaders_.size() > 1),
        is_leader_(group_.front() == runtime_.rank()),
        window_(exchanges_sums_ ? 8 : 3) {
    for (std::size_t slot = 0; exchanges_sums_ && is_leader_ && slot < window_; ++slot)
      exchanges_.emplace_back(runtime_, leaders_);
    for (const int leader : leaders_) groups_.push_back(runtime_.topology.group(leader));
  }

  void prepare(std::size_t /*gpu_bucket_bytes*/, std::span<Offer> offers) override {
    // Small enough to stay in the cache, yet with a fair message for each other group.
    const std::size_t bucket_bytes = std::min(
        runtime_.settings.chunk_bytes / 4 * std::max<std::size_t>(leaders_.size(), 2), 16 * mib);
    buckets_.clear();
    for (const Party::Member& member : party_.members())
      buckets_.push_back(&member.copy->buckets(bucket_bytes));
    take_scratch();
    for (std::size_t device = 0; device < own_.size(); ++device) {
      offers[device].stages = expose(reinterpret_cast<std::byte*>(stages_));
      offers[device].start = expose(own_[device].start);
      offers[device].in_place = own_[device].in_place;
    }
  }

  void rehearse(Call& call, const Terms& terms) override {
    pass(call, terms, &Buckets::integers, false);
    call.agree();
    stages_ = new (stages_) Stages;
    call.agree();
  }

  void run(Call& call, const Terms& terms) override {
    pass(call, terms, integers_only_ ? &Buckets::integers : &Buckets::all, true);
  }

 private:
  using Selection = std::span<const Bucket> (Buckets::*)() const noexcept;

  struct Replica {
    std::byte* start;
    bool in_place;
    Factor factor{};
  };

  void pass(Call& call, const Terms& terms, Selection selection, bool writes) {
    selection_ = selection;
    writes_ = writes;
    overflow_.reset();
    meet(terms);
    filling_ = partials_sent_ = results_sent_ = draining_ = drained_ = 0;
    std::optional<Meter::Use> shared_memory;
    std::optional<Meter::Use> mpi;
    if (group_.size() > 1) shared_memory.emplace(runtime_.traffic.shared_memory);
    if (!exchanges_.empty()) mpi.emplace(runtime_.traffic.mpi);
    const Call::Subject subject(call, [&] { return party_.name_arrays_in(plan()[drained_]); });
    call.wait("the other ranks' arrays, or its own to be marked ready", [&] {
      // Some steps at a time, since a pause after each would give the core away.
      for (int steps = 0; steps < 256 && (drain() || exchange() || reduce() || fill()); ++steps)
        call.note_work();
      return drained_ == plan().size();
    });
    if (overflow_) call.attempt([&] { report(*overflow_); });
  }

  void report(const Overflow& overflow) const {
    const Bucket& bucket = *overflow.bucket;
    const std::size_t offset = bucket.offset + overflow.element * element_bytes(bucket.dtype);
    for (const std::size_t index : bucket.buffers) {
      const WorkingState::Buffer& buffer = party_.members().front().copy->buffers[index];
      if (offset < buffer.offset || offset >= buffer.offset + buffer.bytes) continue;
      reject("the sum of array {} does not fit its dtype, {}; give it a wider one",
             quote(buffer.names.front()), to_string(buffer.dtype));
    }
  }

  std::span<const Bucket> plan(std::size_t device = 0) const {
    return (buckets_[device]->*selection_)();
  }
  std::size_t room() const { return buckets_.front()->room(); }
  std::size_t exchange_bytes() const {
    return ExchangeSlot::bytes(*buckets_.front(), leaders_.size());
  }

  /// It has the stages, then a leader's exchange slots, and then the rings.
  void take_scratch() {
    const auto in_place = [&](const Party::Member& member) {
      return backend_.is_host() && member.copy->flat() != nullptr;
    };
    const auto& members = party_.members();
    const std::size_t rings_start =
        sizeof(Stages) + (exchanges_sums_ && is_leader_ ? window_ * exchange_bytes() : 0);
    const std::size_t rings = members.size() - std::ranges::count_if(members, in_place);
    uses_slots_ = rings > 0 || exchanges_sums_;
    Block& scratch = *members.front().copy->scratch;
    if (const std::size_t bytes = rings_start + rings * window_ * room(); scratch.size() < bytes) {
      Pools& pools = *runtime_.pools;
      scratch = (backend_.is_host() ? pools.host_replicas() : pools.pinned()).allocate(bytes);
    }
    stages_ = new (scratch.data()) Stages;
    own_.clear();
    std::byte* ring = scratch.data() + rings_start;
    for (const Party::Member& member : members) {
      own_.push_back(
          {in_place(member) ? member.copy->flat() : std::exchange(ring, ring + window_ * room()),
           in_place(member)});
    }
  }

  std::uint64_t expose(const std::byte* own) const {
    return group_.size() > 1 ? runtime_.shared.own->offset_of(own) : 0;
  }

  void meet(const Terms& terms) {
    rounding_ = terms.rounding();
    // In a mean, each group takes its own first, so that equal values stay equal at every step.
    factors_of_groups_.assign(groups_.size(), {terms.is_mean() ? 0.0 : 1.0, 1});
    double own_factor = 1;
    for (std::size_t group = 0; terms.is_mean() && exchanges_sums_ && group < groups_.size();
         ++group) {
      double& factor = factors_of_groups_[group].of_floats;
      for (const int rank : groups_[group]) {
        for (const Offer& offer : terms.of(rank)) factor += offer.factor.of_floats;
      }
      if (groups_[group] == group_ && factor > 0) own_factor = factor;
    }

    group_stages_.clear();
    replicas_.clear();
    for (const int rank : group_) {
      const std::span<const Offer> offers = terms.of(rank);
      const bool self = rank == runtime_.rank();
      const auto reach = [&](std::uint64_t offset) {
        return runtime_.arena_of(rank).writable(offset);
      };
      group_stages_.push_back(self ? stages_ : reinterpret_cast<Stages*>(reach(offers[0].stages)));
      for (std::size_t device = 0; device < offers.size(); ++device) {
        const Offer& offer = offers[device];
        replicas_.push_back({self ? own_[device].start : reach(offer.start),
                             offer.in_place,
                             {offer.factor.of_floats / own_factor, offer.factor.of_integers}});
      }
      if (self) shard_ = group_stages_.size() - 1;
    }
  }

  std::byte* place(const Replica& replica, std::size_t index) const {
    return replica.start + (replica.in_place ? plan()[index].offset : index % window_ * room());
  }
  ExchangeSlot exchange_slot(std::size_t index) const {
    auto* slots = reinterpret_cast<std::byte*>(group_stages_.front() + 1);
    return ExchangeSlot::at(slots + index % window_ * exchange_bytes(), *buckets_.front());
  }
  bool group_has(std::atomic<std::size_t> Stages::*stage, std::size_t index) const {
    return std::ranges::all_of(group_stages_, [&](const Stages* other) {
      return (other->*stage).load(std::memory_order_acquire) > index;
    });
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
    if (filling_ == plan().size() || (uses_slots_ && filling_ == drained_ + window_) ||
        !party_.is_ready(plan()[filling_])) {
      return false;
    }
    for (std::size_t device = 0; device < own_.size(); ++device) {
      const Buckets& buckets = *buckets_[device];
      const Bucket& bucket = plan(device)[filling_];
      const Queue lane = queue(device, Lane::collective);
      std::byte* slot = place(own_[device], filling_);
      party_.follow(device, bucket, lane);
      buckets.load(bucket, backend_.is_host() ? slot : buckets.on_device(bucket), lane);
      if (!backend_.is_host())
        backend_.copy(slot, {}, {buckets.on_device(bucket), bucket.bytes}, lane.device, lane);
      fills_.push_back(backend_.record(lane));
    }
    ++filling_;
    return true;
  }

  bool reduce() {
    const std::size_t index = stages_->reduced.load(std::memory_order_relaxed);
    if (!group_has(&Stages::filled, index)) return false;
    const Bucket& bucket = plan()[index];
    const Shard shard(bucket, shard_, group_.size());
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
    runtime_.traffic.shared_memory.count(
        {others, 0, others * shard.count * element_bytes(bucket.dtype)});
    stages_->reduced.store(index + 1, std::memory_order_release);
    return true;
  }

  bool exchange() {
    if (exchanges_.empty()) return false;
    const std::size_t oldest = stages_->exchanged.load(std::memory_order_relaxed);
    if (oldest < results_sent_ && exchanges_[oldest % window_].finished()) {
      stages_->exchanged.store(oldest + 1, std::memory_order_release);
      return true;
    }
    if (results_sent_ < partials_sent_ &&
        exchanges_[results_sent_ % window_].try_to_send_result(rounding_, overflow_)) {
      ++results_sent_;
      return true;
    }
    if (!group_has(&Stages::reduced, partials_sent_)) return false;
    exchanges_[partials_sent_ % window_].send_partial(
        plan()[partials_sent_], exchange_slot(partials_sent_), factors_of_groups_);
    ++partials_sent_;
    return true;
  }

  bool drain() {
    if (pop_finished(drains_)) {
      ++drained_;
      return true;
    }
    const bool arrived =
        exchanges_sums_
            ? group_stages_.front()->exchanged.load(std::memory_order_acquire) > draining_
            : group_has(&Stages::reduced, draining_);
    if (!arrived) return false;
    if (!writes_) {
      drained_ = ++draining_;
      return true;
    }
    for (std::size_t device = 0; device < own_.size(); ++device) {
      const Buckets& buckets = *buckets_[device];
      const Bucket& bucket = plan(device)[draining_];
      const Queue lane = queue(device, Lane::collective);
      const std::byte* result =
          exchanges_sums_ ? exchange_slot(draining_).result : place(own_[device], draining_);
      const bool store_suffices = backend_.is_host() && !own_[device].in_place;
      if (!store_suffices && result != buckets.on_device(bucket))
        backend_.copy(buckets.on_device(bucket), lane.device, {result, bucket.bytes}, {}, lane);
      buckets.store(bucket, store_suffices ? result : buckets.on_device(bucket), lane);
      drains_.push_back(backend_.record(lane));
    }
    ++draining_;
    return true;
  }

  const Party& party_;
  const bool integers_only_;
  Runtime& runtime_;
  Backend& backend_;
  const std::vector<int> leaders_;
  const std::vector<int> group_;
  std::vector<std::vector<int>> groups_;
  const bool exchanges_sums_;
  const bool is_leader_;
  /// How many buckets may be in slots at once.
  const std::size_t window_;
  bool uses_slots_ = false;

  // For each of this rank's devices.
  std::vector<const Buckets*> buckets_;
  std::vector<Replica> own_;
  // For the whole group.
  std::vector<Stages*> group_stages_;
  std::vector<Replica> replicas_;
  std::size_t shard_ = 0;

  // For the pass that is running.
  Selection selection_ = &Buckets::all;
  bool writes_ = true;
  WeightedSum::Rounding rounding_;
  std::vector<Factor> factors_of_groups_;
  std::optional<Overflow> overflow_;
  Stages* stages_ = nullptr;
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

std::unique_ptr<HostReducer> make_host_reducer(const Party& party, bool integers_only) {
  return std::make_unique<ShardedReducer>(party, integers_only);
}

}  // namespace repliq::detail
