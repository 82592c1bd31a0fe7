#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace repliq::detail {

/// The processes that an endpoint reaches, numbered by rank, and where each of them runs.
class Peers {
 public:
  struct Place {
    /// The same for the ranks of one machine or container, and for no others.
    std::string node_key;
    std::string host_name;
  };

  Peers() = default;
  Peers(int rank, std::uint64_t id, const std::vector<Place>& places) : rank_(rank), id_(id) {
    std::map<std::string, int> numbers;
    for (const auto& [node_key, host_name] : places) {
      if (node_key == places[rank].node_key) {
        if (ranks() == rank) local_rank_ = static_cast<int>(node_ranks_.size());
        node_ranks_.push_back(ranks());
      }
      const auto [entry, is_new] = numbers.try_emplace(node_key, nodes());
      if (is_new) host_names_.push_back(host_name);
      node_of_.push_back(entry->second);
    }
  }

  int rank() const noexcept { return rank_; }
  int ranks() const noexcept { return static_cast<int>(node_of_.size()); }
  /// For each rank. Nodes are numbered in the order of their lowest ranks.
  const std::vector<int>& node_of() const noexcept { return node_of_; }
  int node() const noexcept { return node_of_[rank_]; }
  int nodes() const noexcept { return static_cast<int>(host_names_.size()); }
  const std::vector<int>& node_ranks() const noexcept { return node_ranks_; }
  int local_rank() const noexcept { return local_rank_; }
  const std::string& host_name(int rank) const { return host_names_[node_of_[rank]]; }
  /// Names this set of peers. It is random, and the same on every rank.
  std::uint64_t id() const noexcept { return id_; }

 private:
  int rank_ = 0;
  int local_rank_ = 0;
  std::uint64_t id_ = 0;
  std::vector<int> node_of_;
  std::vector<int> node_ranks_;
  std::vector<std::string> host_names_;
};

}  // namespace repliq::detail
