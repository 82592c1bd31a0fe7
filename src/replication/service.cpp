#include "replication/service.hpp"

#include <utility>

#include "core/abandon.hpp"
#include "replication/fetch/server.hpp"
#include "replication/log/history.hpp"

namespace repliq::detail {
namespace {

std::exception_ptr context_has_gone() {
  return std::make_exception_ptr(
      Error(ErrorCode::invalid_argument, "cannot fetch an array: the context has been destroyed"));
}

}  // namespace

struct ReplicationService::Engine {
  Engine(LocalState& local, Group& group, Bases& bases) : service{local, group, bases} {
    local.pools->reclaimers().add(service.coded);
  }

  ServiceContext service;
  Fetcher fetcher{service};
  Server server{service, fetcher};
  std::map<std::uint64_t, std::shared_ptr<History>> histories;
  /// The stores to speak for in this step.
  std::set<std::uint64_t> changed;
};

ReplicationService::ReplicationService(LocalState& local, Group& group, Bases& bases)
    : group_(group), engine_(std::make_shared<Engine>(local, group, bases)) {
  thread_.emplace(group.endpoint(), [this] { return step(); });
}

ReplicationService::~ReplicationService() { stop(); }

void ReplicationService::add(std::shared_ptr<History> history) {
  const std::lock_guard lock(mutex_);
  new_histories_.push_back(std::move(history));
}

void ReplicationService::note_change(std::uint64_t store) {
  const std::lock_guard lock(mutex_);
  changed_stores_.insert(store);
  thread_->wake();
}

void ReplicationService::submit(std::shared_ptr<FetchOrder> order) {
  group_.require_sound();
  group_.refuse_if_forked("a fetch");
  const std::lock_guard lock(mutex_);
  if (refusal_) std::rethrow_exception(refusal_);
  if (group_.endpoint().is_finalized()) reject("cannot fetch an array after MPI_Finalize");
  new_orders_.push_back(std::move(order));
  thread_->wake();
}

bool ReplicationService::wait_for(const FetchOrder& order, std::chrono::milliseconds time) const {
  group_.refuse_if_forked("a fetch");
  if (order.wait_for(time)) {
    order.throw_if_failed();
    return true;
  }
  group_.require_sound();
  // Twice, since the thread itself gives a better reason at the timeout.
  const Clock::time_point last_step = last_step_;
  if (Clock::now() - last_step > 2 * group_.timeout() && !order.wait_for(std::chrono::seconds(1)) &&
      last_step == last_step_.load()) {
    throw group_.fail_later(
        ErrorCode::timeout,
        fmt::format("a fetch timed out: rank {} is stuck in a call to its GPU or to the network",
                    group_.rank()));
  }
  return false;
}

bool ReplicationService::step() noexcept {
  liveness_.step();
  if (broken_) return false;
  try {
    last_step_ = Clock::now();
    return work();
  } catch (const std::exception& error) {
    const auto* known = dynamic_cast<const Error*>(&error);
    const ErrorCode code = known != nullptr ? known->code() : ErrorCode::other;
    const std::string message =
        code == ErrorCode::timeout
            ? error.what()
            : fmt::format("a fetch failed on rank {}: {}", group_.rank(), error.what());
    broken_ = true;
    refuse_orders(std::make_exception_ptr(group_.fail_later(code, message)));
    return false;
  }
}

bool ReplicationService::work() {
  auto& [service, fetcher, server, histories, changed] = *engine_;
  bool busy = service.mailbox.advance();
  std::vector<Mailbox::Received> messages;
  while (auto message = service.mailbox.take()) messages.push_back(std::move(*message));

  // After the messages, so that a store which one of them is about is known by now.
  std::unique_lock lock(mutex_);
  for (auto& history : std::exchange(new_histories_, {})) histories[history->id()] = history;
  changed.merge(std::exchange(changed_stores_, {}));
  const auto orders = std::exchange(new_orders_, {});
  const bool starts_closing = closing_ && !service.closing;
  lock.unlock();

  for (const auto& order : orders) fetcher.add(order);
  if (starts_closing) {
    service.closing = true;
    server.drop_requests();
    refuse_orders(context_has_gone());
  }
  for (const auto& [from, text] : messages) deliver(from, text);
  service.bases.leave_gpus();
  const bool landed = fetcher.step();
  busy |= server.step(landed) || landed || !messages.empty();
  for (const std::uint64_t store : std::exchange(changed, {})) {
    const auto entry = histories.find(store);
    if (entry == histories.end()) continue;
    busy |= entry->second->speak(service);
    if (!entry->second->finished()) continue;
    entry->second->detach();
    histories.erase(entry);
  }
  const bool exchanging =
      service.nccl.poll([&](int reader) { engine_->service.send(reader, schema::NcclDoneT{}); });

  if (fetcher.awaits_code() || server.is_coding()) thread_->nap(coding_nap);
  if (Clock::now() >= next_tidying_) {
    next_tidying_ = Clock::now() + std::chrono::milliseconds(100);
    service.coded->expire();
    // A lazy store's old version may go at any time, and not only at the end of an update.
    service.local.pools->give_back_freed();
  }
  if (service.closing) {
    lock.lock();
    tally_ = {service.mailbox.balance(),
              service.mailbox.quiet() && !fetcher.is_receiving() && !exchanging};
  }
  return busy;
}

void ReplicationService::deliver(int from, const Message& message) {
  auto& [service, fetcher, server, histories, changed] = *engine_;
  MessageBody body = read_message(
      message, {group_.ranks(), service.fabric.devices_of_ranks[from],
                std::max(service.chunk_bytes(), service.fabric.coded_chunk_bytes(true))});
  if (service.closing && body.AsFetchReply() == nullptr) return;
  const auto hear = [&, this](const auto& about_store) {
    const auto history = engine_->histories.find(about_store.store);
    if (history == engine_->histories.end()) return;
    history->second->hear(from, about_store);
    engine_->changed.insert(history->first);
  };
  if (const auto* announcement = body.AsAnnouncement()) return hear(*announcement);
  if (const auto* report = body.AsReport()) return hear(*report);
  server.hear(from, body) ? group_.note_service() : fetcher.hear(from, body);
}

void ReplicationService::refuse_orders(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  if (!refusal_) refusal_ = error;
  const auto orders = std::exchange(new_orders_, {});
  lock.unlock();
  for (const auto& order : orders) {
    for (std::size_t count = order->take_packs().size(); count > 0; --count) order->settle(error);
  }
  engine_->fetcher.cancel(error);
}

void ReplicationService::drain(Call& call) {
  const auto tally = [&] {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    thread_->wake();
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

void ReplicationService::stop() noexcept {
  if (!engine_) return;
  thread_->stop();
  liveness_.report_failure();
  engine_->service.nccl.abort();
  refuse_orders(context_has_gone());
  for (const auto& [store, history] : engine_->histories) history->detach();
  for (const auto& history : std::exchange(new_histories_, {})) history->detach();
  engine_->histories.clear();
  if (!drained_) abandon(engine_);
  engine_ = nullptr;
  thread_.reset();
}

}  // namespace repliq::detail
