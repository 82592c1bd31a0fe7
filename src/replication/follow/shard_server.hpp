#pragma once

#include <repliq/serving.hpp>

#include "replication/follow/mesh_service.hpp"
#include "replication/log/audience.hpp"

namespace repliq::detail {

/// Lets the followers of a store that another rank serves fetch the shards that this rank has
/// committed. To them it is a relay that has those from the start. It knows nothing of versions,
/// and lends no memory.
class ShardServer final : public MeshService {
 public:
  /// `key` is the store's in this process. Throws if it cannot listen.
  ShardServer(LocalState& local, Group& group, std::shared_ptr<Bases> bases, std::uint64_t key,
              const schema::OpenShardServerT& order)
      : MeshService(local, group, {.token = order.token, .first_caller = first_follower}) {
    mesh_->set_lease(std::chrono::milliseconds(order.lease_milliseconds));
    try {
      start_with(std::move(bases), server_peer, {Path::network}, key);
      mesh_->listen_like(order.host);
    } catch (...) {
      stop();
      throw;
    }
  }
  ~ShardServer() override { stop(); }

  void describe(schema::ShardServerAddressT& answer) const {
    const Card& card = mesh_->card();
    answer.address = address_on(card);
    answer.nonce = card.nonce;
    answer.node = node_of(card);
    answer.is_on_loopback = listens_on_loopback(card);
  }

 private:
  std::string name_of(int peer) const override {
    const Card* card = card_of(peer);
    return card != nullptr ? "follower " + quote(card->name.substr(0, longest_follower_name))
                           : "a follower";
  }
  bool on_this_node(int peer) const override { return shares_node_with(peer); }
  bool answers_for(const Pack& /*pack*/) const override { return true; }

  void on_opening(int /*peer*/, const Card& /*card*/) override {}
  void on_ending(const Mesh::Change& /*ending*/, bool /*was_needed*/) override {}
  bool hear(int /*from*/, MessageBody& body) override {
    if (body.AsFetchRequest() == nullptr)
      fail(ErrorCode::transport, "it sent a message that is not its to send");
    return false;
  }
  bool attend() override {
    engine_->service.bytes_sent.clear();
    return false;
  }
  Clock::duration time_to_rest() const override { return Clock::duration::max(); }
  std::exception_ptr on_failure(ErrorCode code, const std::string& message) override {
    local_.log().error("no longer sending shards to followers: " + message);
    close_mesh();
    return std::make_exception_ptr(Error(code, message));
  }
};

}  // namespace repliq::detail
