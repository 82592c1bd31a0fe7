#include "replication/digest_vote.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "core/array_access.hpp"
#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

/// Collective. Joins every rank's list.
template <class T>
std::vector<T> gather_lists(Call& call, const std::vector<T>& own) {
  std::vector<T> all;
  for (const Message& message : call.all_gather(MessageWriter().put_list(own).take()))
    std::ranges::copy(MessageReader(message).get_list<T>(), std::back_inserter(all));
  return all;
}

}  // namespace

DigestVote::DigestVote(Call& call, std::vector<std::uint64_t> references,
                       const std::vector<Ballot>& own)
    : winners_(std::move(references)) {
  std::vector<std::uint64_t> differing;
  for (const Ballot& ballot : own) {
    if (ballot.digest != winners_[ballot.array]) differing.push_back(ballot.array);
  }
  differing = gather_lists(call, differing);
  if (differing.empty()) return;

  const std::set<std::uint64_t> doubted(differing.begin(), differing.end());
  std::ranges::copy_if(own, std::back_inserter(ballots_),
                       [&](const Ballot& ballot) { return doubted.contains(ballot.array); });
  ballots_ = gather_lists(call, ballots_);

  std::map<std::uint64_t, std::map<std::uint64_t, int>> support;
  for (const Ballot& ballot : ballots_) support[ballot.array][ballot.digest] += ballot.weight;
  for (auto& [array, weights] : support) {
    for (const auto& [digest, weight] : weights) {
      if (weight > weights[winners_.at(array)]) winners_[array] = digest;
    }
  }
}

std::vector<DigestVote::Ballot> DigestVote::outliers() const {
  std::vector<Ballot> found = ballots_;
  std::erase_if(found,
                [&](const Ballot& ballot) { return ballot.digest == winners_[ballot.array]; });
  return found;
}

const DigestVote::Ballot* DigestVote::holder_of_winner(std::size_t array) const {
  const auto found = std::ranges::find_if(ballots_, [&](const Ballot& ballot) {
    return ballot.array == array && ballot.digest == winners_[array];
  });
  return found != ballots_.end() ? &*found : nullptr;
}

std::uint64_t digest_term_of_array(std::string_view name, DType dtype, const Shape& shape,
                                   std::uint64_t digest) {
  const std::string line = fmt::format("{} {} {:016x}", name, describe(dtype, shape), digest);
  return digest_bytes(std::as_bytes(std::span(line)));
}

}  // namespace repliq::detail
