#include "replication/service.hpp"

#include <thread>
#include <utility>

#include "replication/log/history.hpp"

namespace repliq::detail {

std::exception_ptr ReplicationService::context_has_gone() {
  return std::make_exception_ptr(
      Error(ErrorCode::invalid_argument, "cannot fetch an array: the context has been destroyed"));
}

void ReplicationService::start(std::shared_ptr<Bases> bases, Endpoint& endpoint, Terms terms) {
  // NOLINTNEXTLINE(modernize-make-shared): its parts refer to each other, and so cannot move.
  engine_.reset(new Engine{{local_, group_, std::move(bases), endpoint, *this, std::move(terms)}});
  local_.pools->reclaimers().add(engine_->service.coded);
  const std::lock_guard lock(mutex_);
  thread_.emplace(endpoint, [this] { return step(); });
}

void ReplicationService::wake() {
  const std::lock_guard lock(mutex_);
  if (thread_) thread_->wake();
}

void ReplicationService::add(std::shared_ptr<History> history) {
  const std::lock_guard lock(mutex_);
  new_histories_.push_back(std::move(history));
}

void ReplicationService::note_change(std::uint64_t store) {
  const std::lock_guard lock(mutex_);
  changed_stores_.insert(store);
  if (thread_) thread_->wake();
}

void ReplicationService::submit(std::shared_ptr<FetchOrder> order) {
  group_.require_sound();
  group_.refuse_if_forked("a fetch");
  const std::lock_guard lock(mutex_);
  if (refusal_) std::rethrow_exception(refusal_);
  if (group_.endpoint().is_finalized()) reject("cannot fetch an array after MPI_Finalize");
  new_orders_.push_back(std::move(order));
  if (thread_) thread_->wake();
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

void ReplicationService::note_pause(Clock::time_point now) {
  const Clock::time_point last_step = last_step_;
  if (now - last_step > VersionLog::grace / 2 && paused_after_.exchange(last_step) != last_step)
    caught_up_at_ = now + VersionLog::grace / 5;
}

void ReplicationService::catch_up() {
  const Clock::time_point now = Clock::now();
  note_pause(now);
  if (now < caught_up_at_.load()) std::this_thread::sleep_until(caught_up_at_.load());
}

bool ReplicationService::step() noexcept {
  before_step();
  if (broken_) return false;
  try {
    const Clock::time_point now = Clock::now();
    note_pause(now);
    last_step_ = now;
    return work();
  } catch (const std::exception& error) {
    const auto* known = dynamic_cast<const Error*>(&error);
    broken_ = true;
    refuse_orders(on_failure(known != nullptr ? known->code() : ErrorCode::other, error.what()));
    return false;
  }
}

std::exception_ptr ReplicationService::on_failure(ErrorCode code, const std::string& message) {
  return std::make_exception_ptr(group_.fail_later(
      code, code == ErrorCode::timeout
                ? message
                : fmt::format("a fetch failed on rank {}: {}", group_.rank(), message)));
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
  lock.unlock();

  for (const auto& order : orders) {
    note_order(order);
    fetcher.add(order);
  }
  busy |= before_messages();
  for (const auto& [from, text] : messages) deliver(from, text);
  service.bases->leave_gpus();
  const bool landed = fetcher.step();
  busy |= server.step(landed) || landed || !messages.empty();
  busy |= after_transfers();
  busy |= speak();

  if (fetcher.awaits_code() || server.is_coding()) nap(coding_nap);
  if (Clock::now() >= next_tidying_) {
    next_tidying_ = Clock::now() + std::chrono::milliseconds(100);
    service.coded->expire();
    // A lazy store's old version may go at any time, and not only at the end of an update.
    local_.pools->give_back_freed();
    tidy();
  }
  return busy;
}

bool ReplicationService::speak() {
  bool has_spoken = false;
  for (const std::uint64_t store : std::exchange(engine_->changed, {})) {
    const auto entry = engine_->histories.find(store);
    if (entry == engine_->histories.end()) continue;
    has_spoken |= entry->second->speak(engine_->service);
    if (entry->second->needs_watching()) engine_->changed.insert(store);
    if (!entry->second->finished()) continue;
    entry->second->detach();
    engine_->histories.erase(entry);
  }
  return has_spoken;
}

void ReplicationService::dispatch(int from, MessageBody& body) {
  if (engine_->server.hear(from, body)) return group_.note_service();
  engine_->fetcher.hear(from, body);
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

bool ReplicationService::has_stopped() const {
  const std::lock_guard lock(mutex_);
  return !thread_;
}

void ReplicationService::stop() noexcept {
  std::call_once(stopped_, [&] {
    if (!thread_) return;
    thread_->stop();
    paused_after_ = last_step_.load();
    const bool is_released = wind_up();
    refuse_orders(context_has_gone());
    for (const auto& [store, history] : engine_->histories) history->detach();
    for (const auto& history : std::exchange(new_histories_, {})) history->detach();
    engine_->histories.clear();
    if (!is_released) group_.abandon(engine_);
    engine_ = nullptr;
    const std::lock_guard lock(mutex_);
    thread_.reset();
  });
}

}  // namespace repliq::detail
