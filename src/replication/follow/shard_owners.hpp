#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "replication/follow/shard_servers.hpp"

namespace repliq::detail {

/// What a rank that serves followers knows of the other ranks' shard servers, and tells them.
class ShardOwners {
 public:
  /// `servers` is null if there are no other ranks.
  ShardOwners(ShardServers* servers, int own_rank, schema::OpenShardServerT order)
      : servers_(servers), own_rank_(own_rank), order_(std::move(order)) {}

  /// Has each of the `owners` open a server, unless it has been told to, and takes their answers.
  void keep_open(const std::set<int>& owners) {
    if (servers_ == nullptr) return;
    for (const int owner : owners) {
      if (owner != own_rank_ && answers_.try_emplace(owner).second) servers_->post(owner, order_);
    }
    if (!is_waiting()) return;
    for (auto& [owner, answer] : servers_->take_addresses(order_.store)) {
      if (answer.serial == order_.serial) answers_[owner] = std::move(answer);
    }
  }
  bool is_waiting() const {
    return std::ranges::any_of(answers_, [](const auto& entry) { return !entry.second; });
  }
  /// Null unless that rank listens.
  const schema::ShardServerAddressT* server_of(int owner) const {
    const auto found = answers_.find(owner);
    if (found == answers_.end()) return nullptr;
    const auto& answer = found->second;
    return answer && !answer->address.empty() ? &*answer : nullptr;
  }

  void note_bases(int follower, const Packs& packs) const {
    std::map<int, std::vector<std::uint64_t>> by_owner;
    for (const auto& pack : packs) {
      if (server_of(pack->owner) != nullptr) by_owner[pack->owner].push_back(pack->id);
    }
    for (auto& [owner, ids] : by_owner)
      servers_->post(owner, schema::FollowerBasesT{{}, order_.store, follower, std::move(ids)});
  }
  void forget_follower(int follower) const {
    for (const auto& [owner, answer] : answers_)
      servers_->post(owner, schema::FollowerBasesT{{}, order_.store, follower, {}});
  }
  void close() {
    for (const auto& [owner, answer] : std::exchange(answers_, {}))
      servers_->post(owner, schema::CloseShardServerT{{}, order_.store});
  }

 private:
  ShardServers* servers_;
  int own_rank_;
  schema::OpenShardServerT order_;
  std::map<int, std::optional<schema::ShardServerAddressT>> answers_;
};

}  // namespace repliq::detail
