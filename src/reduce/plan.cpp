#include "reduce/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "group/fabric.hpp"

namespace repliq::detail {

ReductionPlan::ReductionPlan(const std::vector<int>& devices_of_ranks, Operation operation)
    : operation_(operation) {
  for (const int devices : devices_of_ranks) {
    offers_.resize(offers_.size() + devices);
    starts_.push_back(offers_.size() * sizeof(Offer));
  }
}

void ReductionPlan::exchange(Call& call, const ReductionInputs& inputs,
                             std::span<const Offer> own) {
  std::ranges::copy(own, &offers_[first(call.rank())]);
  call.all_gather_in_place(offers_.data(), starts_);

  const std::uint64_t model = offers_.front().description_hash;
  if (std::ranges::count(offers_, model, &Offer::description_hash) < std::ssize(offers_))
    inputs.report_difference(call, model);
  const auto weight_of = [](const Offer& offer) { return offer.factor.of_floats; };
  const double most = weight_of(std::ranges::max(offers_, {}, weight_of));
  if (most == 0) call.refuse(is_copy() ? "no rank is a source" : "every weight is zero");
  sources_.clear();
  for (int rank = 0; is_copy() && rank < call.ranks(); ++rank) {
    if (weight_of(of(rank).front()) > 0) sources_.push_back(rank);
  }
  const bool mean = is_mean();
  even_mean_ = mean && weight_of(std::ranges::min(offers_, {}, weight_of)) == most;
  rounding_ = {mean ? Bound::sources : Bound::none};

  double total = 0;  // In units of the largest, so that it cannot overflow.
  for (const Offer& offer : offers_) total += weight_of(offer) / most;
  if (inputs.members().front().copy->has_integers()) weigh_integers(call, most, total);
  if (!mean) return;
  for (Offer& offer : offers_) offer.factor.of_floats = weight_of(offer) / most / total;
}

/// Scales the weights by a power of two, to whole numbers that add up to just under 2^63. That is
/// exact for whole weights, and within 2^-60 of the total for others.
void ReductionPlan::weigh_integers(Call& call, double unit, double total) {
  int shift = 61 - std::ilogb(unit) - std::ilogb(total);
  if (!is_mean() && shift < 0) call.refuse("the weights are too large for a sum of integers");
  if (!is_mean()) shift = std::min(shift, 126);
  std::uint64_t common = is_mean() ? 0 : std::uint64_t{1} << std::min(shift, 63);
  for (Offer& offer : offers_) {
    offer.factor.of_integers =
        static_cast<std::uint64_t>(std::round(std::ldexp(offer.factor.of_floats, shift)));
    common = std::gcd(common, offer.factor.of_integers);
  }
  rounding_.divisor = is_mean() ? 0 : (WideInteger{1} << shift) / common;
  for (Offer& offer : offers_) {
    offer.factor.of_integers /= common;
    if (is_mean()) rounding_.divisor += offer.factor.of_integers;
  }
}

const ReductionPlan& ReductionPlans::agree(Call& call, const ReductionInputs& inputs,
                                           Operation operation, std::span<const Offer> own) {
  const std::tuple key(inputs.members().front().copy->description_hash(), operation,
                       call.overlaps_caller());
  const auto found = plans_.find(key);
  std::shared_ptr<ReductionPlan> plan = found != plans_.end() ? found->second : nullptr;
  const std::uint64_t known = plan && std::ranges::equal(plan->own_, own) ? plan->agreed_in_ : 0;
  const bool all_know_it = call.agree_on(known) && known != 0;
  if (plan) plan->is_warm_ = true;
  if (all_know_it) return *plan;

  if (!plan) plan = std::make_shared<ReductionPlan>(call.fabric().devices_of_ranks, operation);
  call.keep(plan);  // The endpoint writes the offers.
  plan->agreed_in_ = 0;
  plan->exchange(call, inputs, own);
  plan->own_.assign(own.begin(), own.end());
  plan->agreed_in_ = call.number();
  constexpr std::size_t most_plans = 1024;
  if (found == plans_.end() && plans_.size() == most_plans) plans_.clear();
  return *(plans_[key] = plan);
}

}  // namespace repliq::detail
