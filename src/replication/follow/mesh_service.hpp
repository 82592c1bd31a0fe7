#pragma once

#include <memory>
#include <string>
#include <unordered_map>

#include "net/mesh.hpp"
#include "replication/service.hpp"

namespace repliq::detail {

/// A replication service whose peers come and go. A peer that breaks the protocol loses its link,
/// and nothing else happens. The thread sleeps while there is nothing to do.
class MeshService : public ReplicationService {
 protected:
  /// Followers are numbered from here on, by their server.
  static constexpr int first_follower = 2;
  /// A follower numbers those that fetch from it from here on.
  static constexpr int first_reader = first_follower + Mesh::most_peers;
  /// The shard server of rank r of the job has this number plus r.
  static constexpr int first_shard_server = first_reader + Mesh::most_peers;
  /// How long a relay may be silent.
  static constexpr std::chrono::seconds relay_patience{2};
  /// For how long one that has failed a reader is not tried again.
  static constexpr std::chrono::seconds time_out_of_favour{30};

  MeshService(LocalState& local, Group& group, Mesh::Setup setup);
  /// Fills in the terms that both sides of a mesh share, and starts the thread.
  void start_with(std::shared_ptr<Bases> bases, int self, std::set<Path> paths,
                  std::optional<std::uint64_t> store);

  static std::uint64_t node_of(const Card& card) { return std::hash<std::string>()(card.node_key); }
  /// Null unless its link is open.
  const Card* card_of(int peer) const;
  bool shares_node_with(int peer) const;
  void disconnect(int peer, std::string cause);
  /// Ends every link for good.
  void close_mesh() noexcept;

  virtual void on_opening(int peer, const Card& card) = 0;
  /// `was_needed` says that fetches had to turn elsewhere.
  virtual void on_ending(const Mesh::Change& ending, bool was_needed) = 0;
  /// Says whether the message was the subclass's own. If it throws, the link ends.
  virtual bool hear(int from, MessageBody& body) = 0;
  /// Says whether it did anything.
  virtual bool attend() = 0;
  /// For how long the thread may sleep, unless it is woken or has transfers to poll.
  virtual Clock::duration time_to_rest() const = 0;
  /// The links have ended for good.
  virtual void on_close() noexcept {}

  const std::unique_ptr<Mesh> mesh_;

 private:
  bool before_messages() final;
  void deliver(int from, const Message& message) final;
  bool after_transfers() final;
  bool wind_up() noexcept final;

  std::unordered_map<int, Card> cards_;
};

}  // namespace repliq::detail
