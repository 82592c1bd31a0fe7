#include "replication/follow/shard_servers.hpp"

#include "replication/follow/shard_server.hpp"
#include "replication/log/history.hpp"

namespace repliq::detail {

ShardServers::ShardServers(std::function<void()> wake) : wake_(std::move(wake)) {}

ShardServers::~ShardServers() = default;

void ShardServers::close_all() noexcept { running_.clear(); }

std::map<int, schema::ShardServerAddressT> ShardServers::take_addresses(std::uint64_t store) {
  const std::lock_guard lock(mutex_);
  auto answers = addresses_.extract(store);
  return answers ? std::move(answers.mapped()) : std::map<int, schema::ShardServerAddressT>();
}

bool ShardServers::step(ServiceContext& service, const Histories& histories) {
  std::erase_if(running_,
                [&](const auto& entry) { return !histories.contains(entry.first.first); });
  std::unique_lock lock(mutex_);
  auto outbox = std::exchange(outbox_, {});
  lock.unlock();
  if (service.muted) return false;
  for (auto& [owner, message] : outbox) service.mailbox.send(owner, std::move(message));
  return !outbox.empty();
}

void ShardServers::open(ServiceContext& service, History* history, int from,
                        const schema::OpenShardServerT& order) {
  schema::ShardServerAddressT answer{{}, order.store, order.serial};
  try {
    if (history != nullptr) {
      auto server = std::make_unique<ShardServer>(service.local, service.group, service.bases,
                                                  history->key(), order);
      server->describe(answer);
      history->keep_bases_for_followers();
      running_[{order.store, from}] = {std::move(server)};
    }
  } catch (const std::exception& error) {
    service.local.log().warn(
        fmt::format("followers get this rank's shards through rank {}: {}", from, error.what()));
  }
  service.send(from, answer);
}

bool ShardServers::hear(ServiceContext& service, const Histories& histories, int from,
                        const MessageBody& body) {
  const auto history_of = [&](std::uint64_t store) {
    const auto found = histories.find(store);
    return found != histories.end() ? found->second.get() : nullptr;
  };
  if (const auto* order = body.AsOpenShardServer()) {
    open(service, history_of(order->store), from, *order);
  } else if (const auto* answer = body.AsShardServerAddress()) {
    const std::lock_guard lock(mutex_);
    addresses_[answer->store][from] = *answer;
  } else if (const auto* end = body.AsCloseShardServer()) {
    const auto closed = running_.extract({end->store, from});
    if (!closed || history_of(end->store) == nullptr) return true;
    for (const int follower : closed.mapped().followers)
      history_of(end->store)->forget_follower(follower);
  } else if (const auto* bases = body.AsFollowerBases()) {
    const auto running = running_.find({bases->store, from});
    if (running == running_.end() || history_of(bases->store) == nullptr) return true;
    running->second.followers.insert(bases->follower);
    for (const std::uint64_t id : bases->packs) {
      if (const auto pack = service.find_pack(id)) service.bases->note(bases->follower, pack);
    }
    if (!bases->packs.empty()) return true;
    running->second.followers.erase(bases->follower);
    history_of(bases->store)->forget_follower(bases->follower);
  } else {
    return false;
  }
  return true;
}

}  // namespace repliq::detail
