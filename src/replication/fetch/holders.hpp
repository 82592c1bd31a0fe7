#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/function_ref.hpp"

namespace repliq::detail {

/// The readers that have asked an owner for one pack, and so have it or are getting it. Each gets
/// it from one that asked before, so that no two wait for each other. It does no I/O.
class Holders {
 public:
  struct Place {
    std::uint64_t node;
    /// Whether readers on its own node can fetch from it, and whether those on others can.
    bool serves_node = true;
    bool relays = true;
  };
  /// None for a reader that has gone for good.
  using PlaceOf = FunctionRef<std::optional<Place>(int)>;

  /// `rank` has said that it no longer has the pack.
  void forget(int rank) {
    for (Entry& entry : entries_) entry.gone |= entry.rank == rank;
  }

  /// The one that is to serve `reader`: one on its node, or a relay, or else the owner. A
  /// reader that has a `base` needs a relay that had the same, which can pass its steps on.
  int source_for(int reader, std::uint64_t base, int owner, PlaceOf place_of) {
    const std::uint64_t node = place_of(reader).value().node;
    const bool is_near_owner = place_of(owner).value().node == node;
    std::vector<int> relays;
    int neighbour = -1;
    auto entry = entries_.begin();
    while (entry != entries_.end() && entry->rank != reader) {
      const std::optional<Place> place = place_of(entry->rank);
      if (!place) {
        entry = entries_.erase(entry);
        continue;
      }
      const auto& [rank, its_base, crossed, gone] = *entry++;
      if (gone) continue;
      if (neighbour < 0 && place->node == node && place->serves_node) neighbour = rank;
      if (crossed && place->relays && (base == 0 || its_base == base)) relays.push_back(rank);
    }
    if (entry == entries_.end()) entry = entries_.emplace(entry);
    *entry = {reader, base, neighbour < 0 && !is_near_owner, false};
    if (neighbour >= 0) return neighbour;
    // In a chain each link carries the pack once. A tree from there on keeps the way short.
    constexpr std::size_t chain = 4;
    const std::size_t count = is_near_owner ? 0 : relays.size();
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
