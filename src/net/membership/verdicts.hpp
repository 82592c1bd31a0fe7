#pragma once

#include <set>

#include <fmt/format.h>

#include "core/ranges.hpp"
#include "net/membership/view.hpp"
#include "net/tcp/handshake.hpp"

// The errors with which the group of an epoch ends.
namespace repliq::detail {

/// Such as "ranks 1-2 (on gpu1)", and those ranks.
template <class Test>
std::pair<std::string, std::vector<int>> name_members(const View& view, Test test) {
  std::vector<int> ranks;
  std::set<std::string> hosts;
  for (int rank = 0; rank < std::ssize(view.members); ++rank) {
    if (!test(view.members[rank].id)) continue;
    ranks.push_back(rank);
    hosts.insert(decode<Card>(view.members[rank].card, largest_hello).host_name);
  }
  return {fmt::format("{} (on {})", name_ranks(ranks), fmt::join(hosts, ", ")), ranks};
}

/// It is the same for every member that `next` has.
inline FatalError verdict_on(const View& last, const View& next, ProcessId self) {
  const auto [names, lost] = name_members(last, [&](ProcessId id) { return !next.has(id); });
  if (!next.has(self)) {
    return {ErrorCode::rank_lost,
            fmt::format("the job has gone on without {}, which includes this process; regroup "
                        "makes it a newcomer",
                        names),
            lost};
  }
  if (!lost.empty())
    return {ErrorCode::rank_lost, fmt::format("the job has lost {}; the others can regroup", names),
            lost};
  if (!next.fault.text.empty()) return {next.fault.code, next.fault.text};
  return {ErrorCode::rank_lost,
          "the ranks have lost touch, or one has aborted its step; they can regroup"};
}

/// `fate` says what has become of the suspects, such as "have gone".
inline FatalError verdict_without_majority(const Standpoint& own, std::string_view fate) {
  if (own.view.epoch == 0) return {ErrorCode::rank_lost, "the ranks that it applied to have gone"};
  const auto [names, lost] = name_members(
      own.view, [&](ProcessId id) { return std::ranges::count(own.suspects, id) > 0; });
  return {ErrorCode::transport,
          fmt::format("this rank has no majority to go on with: of the job's {}, too many {}: {}",
                      own.view.members.size(), fate, names),
          lost};
}

}  // namespace repliq::detail
