#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "reduce/inputs.hpp"
#include "reduce/weighted_sum.hpp"

namespace repliq::detail {

enum class Operation { average, sum };

/// What one working copy brings to a reduction.
struct Offer {
  std::uint64_t description_hash;
  /// Its weight until the plan is agreed, and then what its values are multiplied by.
  Factor factor;
  // On the host, and as offsets in its rank's arena:
  std::uint64_t stages;
  std::uint64_t start;
  /// Whether its buckets lie at `start`, as opposed to a ring of slots that they pass through.
  bool in_place;
};

/// What every device of the job brings to a reduction, and how the sums are to be finished. The
/// endpoint writes the offers, so a call must keep the plan.
class ReductionPlan {
 public:
  explicit ReductionPlan(const std::vector<int>& devices_of_ranks);

  /// Collective. Throws an AgreedError unless the working copies are alike, and one has weight.
  void agree(Call& call, const ReductionInputs& inputs, Operation operation);

  std::span<Offer> of(int rank) { return std::span(offers_).subspan(first(rank), count(rank)); }
  std::span<const Offer> of(int rank) const {
    return std::span(offers_).subspan(first(rank), count(rank));
  }
  std::size_t replicas() const noexcept { return offers_.size(); }
  /// Whether the factors make a plain mean.
  bool even_mean() const noexcept { return even_mean_; }
  bool is_mean() const noexcept { return rounding_.bound != Bound::none; }
  const WeightedSum::Rounding& rounding() const noexcept { return rounding_; }

 private:
  /// `unit` is the largest weight, and `total` their sum in that unit.
  void weigh_integers(Call& call, double unit, double total);
  std::size_t first(int rank) const { return starts_[rank] / sizeof(Offer); }
  std::size_t count(int rank) const { return first(rank + 1) - first(rank); }

  std::vector<Offer> offers_;
  /// The byte at which each rank's offers start, and then the end of the last.
  std::vector<std::size_t> starts_{0};
  bool even_mean_ = false;
  WeightedSum::Rounding rounding_;
};

}  // namespace repliq::detail
