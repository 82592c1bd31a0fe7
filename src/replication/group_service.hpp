#pragma once

#include <mutex>
#include <optional>

#include "group/call.hpp"
#include "group/liveness.hpp"
#include "replication/fetch/digest_exchange.hpp"
#include "replication/follow/shard_servers.hpp"
#include "replication/service.hpp"

namespace repliq::detail {

/// The replication service of all of a rank's lazy stores, whose peers are the group's ranks.
///
/// An error that is not one fetch's own ends the thread and fails the context.
class GroupService final : public ReplicationService {
 public:
  GroupService(LocalState& local, Group& group, std::shared_ptr<Bases> bases);
  ~GroupService() override { stop(); }

  void ask_after(int rank) noexcept override { liveness_.ask_after(rank); }
  void ask_for_digests(const Packs& packs) override;
  ShardServers* shard_servers() noexcept override { return &shard_servers_; }
  /// Collective. Fails what is on order, waits until no message is on its way to any rank, and
  /// stops. Without that, what the endpoint may still use is never freed.
  void drain(Call& call);

 private:
  /// How things stood after a step.
  struct Tally {
    std::int64_t messages_on_their_way;
    bool quiet;
  };

  std::string name_of(int peer) const override { return group_.name_with_host(peer); }
  bool on_this_node(int peer) const override {
    return group_.peers().node_of()[peer] == group_.peers().node();
  }
  bool maps_gpus_of(int peer) const override { return on_this_node(peer); }
  bool maps_host_of(int peer) const override {
    return group_.fabric().shared.others.contains(peer);
  }
  std::optional<Holders::Place> place_of(int peer) const override {
    return Holders::Place{static_cast<std::uint64_t>(group_.peers().node_of()[peer])};
  }
  bool answers_for(const Pack& pack) const override { return pack.owner == group_.rank(); }

  void before_step() noexcept override { liveness_.step(); }
  bool before_messages() override;
  void deliver(int from, const Message& message) override;
  bool after_transfers() override;
  bool wind_up() noexcept override;

  LivenessMonitor liveness_{group_};
  DigestExchange digests_;
  ShardServers shard_servers_{[this] { wake(); }};
  bool drained_ = false;

  std::mutex mutex_;
  Packs lacking_digests_;
  bool closing_ = false;
  std::optional<Tally> tally_;
};

}  // namespace repliq::detail
