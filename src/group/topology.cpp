#include "group/topology.hpp"

#include <algorithm>
#include <set>
#include <utility>

namespace repliq::detail {
namespace {

/// Adds the edges of `rank`, if it is among `ranks`, in a tree that starts at the first of them.
void add_edges(Route& route, int rank, const std::vector<int>& ranks, std::size_t chunks) {
  const auto found = std::find(ranks.begin(), ranks.end(), rank);
  if (found == ranks.end()) return;
  // In a chain each link carries the payload once, but the last rank waits a chunk for every hop.
  const std::size_t fan_out = chunks >= ranks.size() ? 1 : 2;
  const auto position = static_cast<std::size_t>(found - ranks.begin());
  if (position > 0) route.parent = ranks[(position - 1) / fan_out];
  for (std::size_t child = position * fan_out + 1;
       child <= (position + 1) * fan_out && child < ranks.size(); ++child) {
    route.children.push_back(ranks[child]);
  }
}

}  // namespace

Topology::Topology(std::vector<int> node_of, std::vector<int> domain_of)
    : node_of_(std::move(node_of)), domain_of_(std::move(domain_of)) {
  for (int rank = 0; rank < std::ssize(domain_of_); ++rank) {
    if (domain_of_[rank] == rank) ++domains_;
  }
}

std::vector<int> Topology::companions(int rank) const {
  std::vector<int> ranks = domain(rank);
  std::erase(ranks, rank);
  return ranks;
}

std::vector<int> Topology::domain(int rank) const {
  std::vector<int> ranks;
  for (int other = 0; other < std::ssize(domain_of_); ++other) {
    if (domain_of_[other] == domain_of_[rank]) ranks.push_back(other);
  }
  return ranks;
}

std::vector<int> Topology::leaders() const {
  const std::set<int> ranks(domain_of_.begin(), domain_of_.end());
  return {ranks.begin(), ranks.end()};
}

Route Topology::route(int rank, int root, std::size_t chunks) const {
  const int ranks = static_cast<int>(domain_of_.size());
  std::set<int> nodes_reached;
  std::vector<int> first_of_each_node;
  std::vector<int> on_this_node;
  for (int step = 0; step < ranks; ++step) {
    const int other = (root + step) % ranks;
    if (holder(other, root) != other) continue;
    if (nodes_reached.insert(node_of_[other]).second) first_of_each_node.push_back(other);
    if (node_of_[other] == node_of_[rank]) on_this_node.push_back(other);
  }
  Route route;
  add_edges(route, rank, first_of_each_node, chunks);
  add_edges(route, rank, on_this_node, chunks);
  return route;
}

}  // namespace repliq::detail
