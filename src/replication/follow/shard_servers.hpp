#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "replication/service_context.hpp"

namespace repliq::detail {

class History;
class ShardServer;

/// What a rank that serves followers and the owners of shards say to each other, through their
/// group's replication service. On an owner, it also runs the shard servers.
class ShardServers {
 public:
  using Histories = std::map<std::uint64_t, std::shared_ptr<History>>;

  /// `wake` has the service take a step.
  explicit ShardServers(std::function<void()> wake);
  ~ShardServers();

  // Any thread may call these two.

  template <class Body>
  void post(int owner, Body body) {
    std::unique_lock lock(mutex_);
    outbox_.emplace_back(owner, write_message(std::move(body)));
    lock.unlock();
    wake_();
  }
  /// The owners' answers about a store since the last call.
  std::map<int, schema::ShardServerAddressT> take_addresses(std::uint64_t store);

  // The rest is for the service's thread.

  /// Sends what was posted, and closes the servers of stores that have gone. Says whether it sent
  /// any.
  bool step(ServiceContext& service, const Histories& histories);
  /// Says whether the message was one of these.
  bool hear(ServiceContext& service, const Histories& histories, int from, const MessageBody& body);
  void close_all() noexcept;

 private:
  struct Running {
    std::unique_ptr<ShardServer> server;
    /// The followers for which this rank keeps bases.
    std::set<int> followers{};
  };

  void open(ServiceContext& service, History* history, int from,
            const schema::OpenShardServerT& order);

  const std::function<void()> wake_;
  /// By their store, and the rank that serves it.
  std::map<std::pair<std::uint64_t, int>, Running> running_;

  std::mutex mutex_;
  std::vector<std::pair<int, Message>> outbox_;
  std::map<std::uint64_t, std::map<int, schema::ShardServerAddressT>> addresses_;
};

}  // namespace repliq::detail
