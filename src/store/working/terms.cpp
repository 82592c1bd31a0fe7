#include "store/working/terms.hpp"

#include <algorithm>

namespace repliq::detail {

Terms::Terms(const std::vector<int>& devices_of_ranks) {
  for (const int devices : devices_of_ranks) {
    starts_.push_back(static_cast<int>(offers_.size() * sizeof(Offer)));
    sizes_.push_back(static_cast<int>(devices * sizeof(Offer)));
    offers_.resize(offers_.size() + devices);
  }
}

void Terms::agree(Call& call, const Party& party, Operation operation) {
  for (Offer* offer = of(call.rank()).data(); const Party::Member& member : party.members()) {
    offer->description_hash = member.copy->description_hash();
    offer++->factor = member.weight;
  }
  call.all_gather_in_place(offers_.data(), sizes_, starts_);

  const std::uint64_t model = offers_.front().description_hash;
  if (std::ranges::count(offers_, model, &Offer::description_hash) < std::ssize(offers_))
    party.report_difference(call, model);
  const auto [least, most] = std::ranges::minmax(offers_, {}, &Offer::factor);
  if (most.factor == 0) call.refuse("every weight is zero");
  even_mean_ = operation == Operation::average && least.factor == most.factor;
  if (operation == Operation::sum) return;

  double total = 0;  // In units of the largest, so that it cannot overflow.
  for (const Offer& offer : offers_) total += offer.factor / most.factor;
  for (Offer& offer : offers_) offer.factor = offer.factor / most.factor / total;
}

}  // namespace repliq::detail
