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

/// Which ranks share a node, and which of those form a domain, within which each rank can read the
/// others' host replicas in place. The same on every rank.
class Topology {
 public:
  /// A domain is named by its lowest rank.
  Topology(std::vector<int> node_of, std::vector<int> domain_of);

  /// The rank whose memory holds `rank`'s replica of what `root` sends.
  int holder(int rank, int root) const {
    return domain_of_[rank] == domain_of_[root] ? root : domain_of_[rank];
  }
  /// The other ranks of a rank's domain.
  std::vector<int> companions(int rank) const;
  /// All the ranks of a rank's domain, in order.
  std::vector<int> domain(int rank) const;
  /// The lowest rank of each domain.
  std::vector<int> leaders() const;
  int domains() const noexcept { return domains_; }
  bool any_shared() const noexcept { return domains_ < std::ssize(domain_of_); }

  /// A holder's place in the tree that takes `chunks` messages from `root` to every holder, and
  /// into each node once.
  Route route(int rank, int root, std::size_t chunks) const;

 private:
  std::vector<int> node_of_;
  std::vector<int> domain_of_;
  int domains_ = 0;
};

}  // namespace repliq::detail
