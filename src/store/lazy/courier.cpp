#include "store/lazy/courier.hpp"

#include <utility>

#include "comm/mpi_library.hpp"
#include "core/abandon.hpp"
#include "store/lazy/history.hpp"
#include "store/lazy/server.hpp"

namespace repliq::detail {
namespace {

std::exception_ptr context_has_gone() {
  return std::make_exception_ptr(
      Error(ErrorCode::invalid_argument, "cannot fetch an array: the context has been destroyed"));
}

}  // namespace

struct Courier::Engine {
  explicit Engine(Runtime& runtime) : depot(runtime) {}

  Depot depot;
  Fetcher fetcher{depot};
  Server server{depot, fetcher};
  std::map<std::uint64_t, std::shared_ptr<History>> histories;
  /// The stores to speak for in this step.
  std::set<std::uint64_t> changed;
};

Courier::Courier(Runtime& runtime) : runtime_(runtime), engine_(std::make_shared<Engine>(runtime)) {
  thread_.emplace([this] { return step(); });
}

Courier::~Courier() { stop(); }

void Courier::add(std::shared_ptr<History> history) {
  const std::lock_guard lock(mutex_);
  new_histories_.push_back(std::move(history));
}

void Courier::note_change(std::uint64_t store) {
  const std::lock_guard lock(mutex_);
  changed_stores_.insert(store);
  thread_->wake();
}

void Courier::submit(std::shared_ptr<FetchOrder> order) {
  runtime_.job.require_sound();
  runtime_.job.refuse_if_forked("a fetch");
  const std::lock_guard lock(mutex_);
  if (refusal_) std::rethrow_exception(refusal_);
  if (mpi_is_finalized()) reject("cannot fetch an array after MPI_Finalize");
  new_orders_.push_back(std::move(order));
  thread_->wake();
}

bool Courier::wait_for(const FetchOrder& order, std::chrono::milliseconds time) const {
  runtime_.job.refuse_if_forked("a fetch");
  if (order.wait_for(time)) {
    order.throw_if_failed();
    return true;
  }
  runtime_.job.require_sound();
  // Twice, since the thread itself gives a better reason at the timeout.
  const Clock::time_point last_step = last_step_;
  if (Clock::now() - last_step > 2 * runtime_.job.timeout() &&
      !order.wait_for(std::chrono::seconds(1)) && last_step == last_step_.load()) {
    throw runtime_.job.fail_later(
        ErrorCode::timeout,
        fmt::format("a fetch timed out: rank {} is stuck in a call to its GPU or to MPI",
                    runtime_.rank()));
  }
  return false;
}

bool Courier::step() noexcept {
  vigil_.step();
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
            : fmt::format("a fetch failed on rank {}: {}", runtime_.rank(), error.what());
    broken_ = true;
    refuse_orders(std::make_exception_ptr(runtime_.job.fail_later(code, message)));
    return false;
  }
}

bool Courier::work() {
  auto& [depot, fetcher, server, histories, changed] = *engine_;
  bool busy = depot.mailbox.advance();
  const std::vector<Mailbox::Letter> letters = depot.mailbox.take_letters();

  // After the letters, so that a store which one of them is about is known by now.
  std::unique_lock lock(mutex_);
  for (auto& history : std::exchange(new_histories_, {})) histories[history->store()] = history;
  changed.merge(std::exchange(changed_stores_, {}));
  const auto orders = std::exchange(new_orders_, {});
  const bool starts_closing = closing_ && !depot.closing;
  lock.unlock();

  for (const auto& order : orders) fetcher.add(order);
  if (starts_closing) {
    depot.closing = true;
    server.drop_requests();
    refuse_orders(context_has_gone());
  }
  for (const auto& [from, text] : letters) deliver(from, MessageReader(text));
  const bool landed = fetcher.step();
  busy |= server.step(landed) || landed || !letters.empty();
  for (const std::uint64_t store : std::exchange(changed, {})) {
    const auto entry = histories.find(store);
    if (entry == histories.end()) continue;
    busy |= entry->second->speak(depot);
    if (!entry->second->finished()) continue;
    entry->second->detach();
    histories.erase(entry);
  }
  const bool exchanging = depot.poll_exchanges();

  if (depot.closing) {
    lock.lock();
    tally_ = {depot.mailbox.balance(), depot.mailbox.quiet() && !fetcher.landing() && !exchanging};
  }
  return busy;
}

void Courier::deliver(int from, MessageReader reader) {
  const auto kind = reader.get<LetterKind>();
  if (engine_->depot.closing && kind != LetterKind::reply) return;
  if (kind == LetterKind::announcement || kind == LetterKind::report) {
    const auto history = engine_->histories.find(reader.get<std::uint64_t>());
    if (history == engine_->histories.end()) return;
    history->second->hear(engine_->depot, from, kind, reader);
    engine_->changed.insert(history->first);
  } else if (kind == LetterKind::sources || kind == LetterKind::reply || kind == LetterKind::sent ||
             kind == LetterKind::patience) {
    engine_->fetcher.hear(from, kind, reader);
  } else {
    runtime_.job.note_service();
    engine_->server.hear(from, kind, reader);
  }
}

void Courier::refuse_orders(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  if (!refusal_) refusal_ = error;
  const auto orders = std::exchange(new_orders_, {});
  lock.unlock();
  for (const auto& order : orders) {
    for (std::size_t count = order->take_packs().size(); count > 0; --count) order->settle(error);
  }
  engine_->fetcher.cancel(error);
}

void Courier::drain(Call& call) {
  const auto tally = [&] {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    thread_->wake();
    return std::exchange(tally_, std::nullopt);
  };
  for (const Clock::time_point start = Clock::now(); !drained_;) {
    if (Clock::now() - start > runtime_.job.timeout())
      fail(ErrorCode::timeout, "fetches are still in flight");
    std::optional<Tally> own;
    call.wait("its own progress thread", [&] { return (own = tally()).has_value(); });
    std::int64_t letters = 0;
    bool quiet = true;
    for (const Message& other :
         call.all_gather(MessageWriter().put(own->letters_on_their_way).put(own->quiet).take())) {
      MessageReader reader(other);
      letters += reader.get<std::int64_t>();
      quiet &= reader.get<bool>();
    }
    if (letters != 0 || !quiet) continue;
    // Exported memory must outlive every import of it.
    thread_->stop();
    engine_->fetcher.close_imports();
    call.agree();
    drained_ = true;
  }
  stop();
}

void Courier::stop() noexcept {
  if (!engine_) return;
  thread_->stop();
  vigil_.report_failure();
  engine_->depot.abort_exchanges();
  refuse_orders(context_has_gone());
  for (const auto& [store, history] : engine_->histories) history->detach();
  for (const auto& history : std::exchange(new_histories_, {})) history->detach();
  engine_->histories.clear();
  if (!drained_) abandon(engine_);
  engine_ = nullptr;
  thread_.reset();
}

}  // namespace repliq::detail
