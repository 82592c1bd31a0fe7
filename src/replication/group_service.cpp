#include "replication/group_service.hpp"

#include <algorithm>
#include <utility>

#include "replication/log/history.hpp"

namespace repliq::detail {

GroupService::GroupService(LocalState& local, Group& group, std::shared_ptr<Bases> bases)
    : ReplicationService(local, group) {
  Terms terms{.self = group.rank(),
              .paths = {Path::network, Path::loan, Path::exported},
              .patience = std::min<Clock::duration>(Clock::duration(group.timeout()) / 4,
                                                    std::chrono::seconds(5)),
              .largest_chunk = unlimited,
              .has_many_readers = group.ranks() > 2};
  if (group.fabric().devices.transport->gpu_links() != nullptr) terms.paths.insert(Path::nccl);
  start(std::move(bases), group.endpoint(), std::move(terms));
}

void GroupService::ask_for_digests(const Packs& packs) {
  std::unique_lock lock(mutex_);
  lacking_digests_.insert(lacking_digests_.end(), packs.begin(), packs.end());
  lock.unlock();
  wake();
}

bool GroupService::before_messages() {
  std::unique_lock lock(mutex_);
  const Packs lacking = std::exchange(lacking_digests_, {});
  const bool starts_closing = closing_ && !engine_->service.muted;
  lock.unlock();
  digests_.ask(engine_->service, lacking);
  if (starts_closing) {
    engine_->service.muted = true;
    engine_->server.drop_requests();
    refuse_orders(context_has_gone());
  }
  return shard_servers_.step(engine_->service, engine_->histories) || !lacking.empty();
}

void GroupService::deliver(int from, const Message& message) {
  ServiceContext& service = engine_->service;
  MessageBody body = read_message(
      message, {group_.ranks(), service.fabric.devices_of_ranks[from],
                std::max(service.chunk_bytes(), service.fabric.coded_chunk_bytes(true))});
  if (service.muted && body.AsFetchReply() == nullptr) return;
  const auto hear = [&](const auto& about_store) {
    const auto history = engine_->histories.find(about_store.store);
    if (history == engine_->histories.end()) return;
    history->second->hear(from, about_store);
    engine_->changed.insert(history->first);
  };
  if (const auto* announcement = body.AsAnnouncement()) return hear(*announcement);
  if (const auto* report = body.AsReport()) return hear(*report);
  if (shard_servers_.hear(service, engine_->histories, from, body)) return;
  if (!digests_.hear(from, body)) dispatch(from, body);
}

bool GroupService::after_transfers() {
  ServiceContext& service = engine_->service;
  const bool has_answered = digests_.answer(service);
  const bool exchanging =
      service.nccl.poll([&](int reader) { service.send(reader, schema::NcclDoneT{}); });
  if (service.muted) {
    const std::lock_guard lock(mutex_);
    tally_ = {service.mailbox.balance(),
              service.mailbox.quiet() && !engine_->fetcher.is_receiving() && !exchanging};
  }
  return has_answered;
}

void GroupService::drain(Call& call) {
  const auto tally = [&] {
    wake();
    const std::lock_guard lock(mutex_);
    closing_ = true;
    return std::exchange(tally_, std::nullopt);
  };
  for (const Clock::time_point start = Clock::now(); !drained_;) {
    if (Clock::now() - start > group_.timeout())
      fail(ErrorCode::timeout, "fetches are still in flight");
    std::optional<Tally> own;
    call.wait("its own progress thread", [&] { return (own = tally()).has_value(); });
    std::int64_t messages = 0;
    bool quiet = true;
    for (const Message& other :
         call.all_gather(MessageWriter().put(own->messages_on_their_way).put(own->quiet).take())) {
      MessageReader reader(other);
      messages += reader.get<std::int64_t>();
      quiet &= reader.get<bool>();
    }
    drained_ = messages == 0 && quiet;
  }
  stop();
}

bool GroupService::wind_up() noexcept {
  liveness_.report_failure();
  shard_servers_.close_all();
  engine_->service.nccl.abort();
  return drained_;
}

}  // namespace repliq::detail
