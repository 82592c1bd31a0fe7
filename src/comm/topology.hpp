#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace repliq::detail {

/// Where one rank stands in a tree.
struct Route {
  std::optional<int> parent;
  std::vector<int> children;
};

/// Which ranks share a node, and which of those share host memory. The same on every rank.
class Topology {
 public:
  Topology() = default;
  /// A group is named by its lowest rank.
  Topology(std::vector<int> node_of, std::vector<int> group_of);

  /// The rank whose memory holds `rank`'s replica of what `root` sends.
  int holder(int rank, int root) const {
    return group_of_[rank] == group_of_[root] ? root : group_of_[rank];
  }
  /// The other ranks of a rank's group.
  std::vector<int> companions(int rank) const;
  /// All of them, in order.
  std::vector<int> group(int rank) const;
  /// The lowest rank of each group.
  std::vector<int> leaders() const;
  int groups() const noexcept { return groups_; }
  bool any_shared() const noexcept { return groups_ < std::ssize(group_of_); }

  /// A holder's place in the tree that takes `chunks` messages from `root` to every holder, and
  /// into each node once.
  Route route(int rank, int root, std::size_t chunks) const;

 private:
  std::vector<int> node_of_;
  std::vector<int> group_of_;
  int groups_ = 0;
};

}  // namespace repliq::detail
