#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace repliq::detail {

/// The ranks that have asked an owner for one pack, and so have it or are getting it. Each gets it
/// from one that asked before, so that no two wait for each other. It does no I/O.
class Holders {
 public:
  /// `rank` has said that it no longer has the pack.
  void forget(int rank) {
    for (Entry& entry : entries_) entry.gone |= entry.rank == rank;
  }

  /// The rank that is to serve `reader`: one on its node, or a relay, or else the owner. A
  /// reader that has a `base` needs a relay that had the same, which can pass its steps on.
  int source_for(int reader, std::uint64_t base, int owner, const std::vector<int>& node_of) {
    std::vector<int> relays;
    int neighbour = -1;
    auto entry = entries_.begin();
    for (; entry != entries_.end() && entry->rank != reader; ++entry) {
      if (entry->gone) continue;
      if (neighbour < 0 && node_of[entry->rank] == node_of[reader]) neighbour = entry->rank;
      if (entry->crossed && (base == 0 || entry->base == base)) relays.push_back(entry->rank);
    }
    if (entry == entries_.end()) entry = entries_.emplace(entry);
    *entry = {reader, base, neighbour < 0, false};
    if (neighbour >= 0) return neighbour;
    // In a chain each link carries the pack once. A tree from there on keeps the way short.
    constexpr std::size_t chain = 4;
    const std::size_t count = relays.size();
    return count == 0 ? owner : relays[count <= chain ? count - 1 : (count + chain) / 2 - 1];
  }

 private:
  struct Entry {
    int rank;
    std::uint64_t base;
    /// Whether it got the pack from another node.
    bool crossed;
    bool gone;
  };

  std::vector<Entry> entries_;
};

}  // namespace repliq::detail
