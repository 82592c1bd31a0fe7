#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "reduce/inputs.hpp"
#include "reduce/weighted_sum.hpp"

namespace repliq::detail {

/// A broadcast is a sum of opaque bytes, in which only the root has weight. In a multicast each
/// source has.
enum class Operation { average, sum, broadcast, multicast };

constexpr BucketKind bucket_kind(Operation operation) {
  return operation == Operation::multicast   ? BucketKind::staged_bytes
         : operation == Operation::broadcast ? BucketKind::bytes
                                             : BucketKind::numbers;
}

/// What one working copy brings to a reduction.
struct Offer {
  std::uint64_t description_hash;
  /// Its weight until the plan is agreed, and then what its values are multiplied by.
  Factor factor;
  /// Whether it is written. Only a broadcast and a multicast leave any alone.
  bool is_target = true;
  // On the host, and as offsets in its rank's arena:
  std::uint64_t stages = 0;
  std::uint64_t exchange_slots = 0;
  std::uint64_t start = 0;
  /// Whether its buckets lie at `start`, as opposed to a ring of slots that they pass through.
  bool in_place = false;

  friend bool operator==(const Offer&, const Offer&) = default;
};

/// What every device of the job brings to a reduction, and how the sums are to be finished.
class ReductionPlan {
 public:
  ReductionPlan(const std::vector<int>& devices_of_ranks, Operation operation);

  std::span<const Offer> of(int rank) const {
    return std::span(offers_).subspan(first(rank), first(rank + 1) - first(rank));
  }
  Operation operation() const noexcept { return operation_; }
  /// Whether it only copies bits, from the ranks whose first device has weight.
  bool is_copy() const noexcept { return bucket_kind(operation_) != BucketKind::numbers; }
  /// Those ranks, which take the buckets in turn.
  const std::vector<int>& sources() const noexcept { return sources_; }
  int source_of(const Bucket& bucket) const { return sources_[bucket.position % sources_.size()]; }
  bool has_targets() const { return std::ranges::any_of(offers_, &Offer::is_target); }
  std::size_t replicas() const noexcept { return offers_.size(); }
  /// Whether the factors make a plain mean.
  bool even_mean() const noexcept { return even_mean_; }
  bool is_mean() const noexcept { return operation_ == Operation::average; }
  const WeightedSum::Rounding& rounding() const noexcept { return rounding_; }
  /// Whether the same buckets have been reduced before. It is the same on every rank.
  bool is_warm() const noexcept { return is_warm_; }

 private:
  friend class ReductionPlans;

  /// Collective. Throws an AgreedError unless the working copies are alike, and one has weight.
  void exchange(Call& call, const ReductionInputs& inputs, std::span<const Offer> own);
  /// `unit` is the largest weight, and `total` their sum in that unit.
  void weigh_integers(Call& call, double unit, double total);
  std::size_t first(int rank) const { return starts_[rank] / sizeof(Offer); }

  Operation operation_;
  std::vector<Offer> offers_;
  /// The byte at which each rank's offers start, and then the end of the last.
  std::vector<std::size_t> starts_{0};
  std::vector<int> sources_;
  bool even_mean_ = false;
  WeightedSum::Rounding rounding_;
  bool is_warm_ = false;
  /// The number of the call that exchanged the offers, or 0, and this rank's as it gave them.
  std::uint64_t agreed_in_ = 0;
  std::vector<Offer> own_;
};

/// The plans of a group's reductions. The ranks exchange their offers only when one has changed.
class ReductionPlans {
 public:
  /// Collective, and a call's first agreement. `own` has an offer for each of the inputs.
  const ReductionPlan& agree(Call& call, const ReductionInputs& inputs, Operation operation,
                             std::span<const Offer> own);

 private:
  /// By description, operation, and whether they overlap the caller. All ranks have the same keys.
  std::map<std::tuple<std::uint64_t, Operation, bool>, std::shared_ptr<ReductionPlan>> plans_;
};

}  // namespace repliq::detail
