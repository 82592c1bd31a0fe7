#include "replication/follow/follower_service.hpp"

#include <algorithm>
#include <utility>

namespace repliq::detail {

using namespace std::chrono_literals;

FollowerService::FollowerService(LocalState& local, Group& group, std::shared_ptr<Bases> bases,
                                 std::string address, const std::string& token,
                                 const FollowOptions& options)
    : MeshService(local, group,
                  {.token = token,
                   .name = options.name,
                   .relays = options.relay,
                   .first_caller = first_reader}),
      address_(std::move(address)),
      reconnection_patience_(std::min<Clock::duration>(group.timeout(), 5s)) {
  // Here, where a bad address is the caller's error.
  mesh_->connect(server_peer, address_);
  is_calling_ = true;
  start_with(std::move(bases), 0, {Path::network, Path::locked_loan, Path::exported}, {});
}

template <class Change>
void FollowerService::publish(Change change) {
  const std::lock_guard lock(shared_mutex_);
  change();
  shared_changed_.notify_all();
}

History* FollowerService::history() const {
  return engine_->histories.empty() ? nullptr : engine_->histories.begin()->second.get();
}

std::string FollowerService::name_of(int peer) const {
  if (peer == server_peer) return "the server at " + address_;
  if (peer >= first_shard_server)
    return fmt::format("rank {} of the server's job", peer - first_shard_server);
  const Card* card = card_of(peer);
  return card != nullptr ? "follower " + quote(card->name) : "another follower";
}

bool FollowerService::on_this_node(int peer) const {
  return shares_node_with(peer) || relays_.is_on_same_node(peer);
}

bool FollowerService::reach(int source) {
  if (source == server_peer) return true;
  Relays::Relay* relay = relays_.find(source);
  if (relay == nullptr || relay->state == Relays::State::shunned || passed_over_.contains(source))
    return false;
  if (relay->state == Relays::State::unlinked) {
    mesh_->connect(source, relay->contact.address, relay->contact.nonce);
    relay->state = Relays::State::linked;
  }
  return true;
}

void FollowerService::pass_over(int relay, std::string_view cause) {
  if (relay == server_peer || !passed_over_.insert(relay).second) return;
  local_.log().warn(fmt::format("passing over {}: {}", name_of(relay), cause));
  engine_->service.send(server_peer, schema::PassedOverT{{}, relay});
  disconnect(relay, std::string(cause));
}

void FollowerService::on_opening(int peer, const Card& /*card*/) {
  if (peer < first_reader || peer >= first_shard_server) return;
  readers_.insert(peer);
  if (!shared_.is_connected) disconnect(peer, "this follower is cut off");
}

void FollowerService::on_ending(const Mesh::Change& ending, bool was_needed) {
  if (ending.peer != server_peer) {
    readers_.erase(ending.peer);
    const bool was_passed_over = passed_over_.erase(ending.peer) > 0;
    if (was_needed && !was_passed_over)
      engine_->service.send(server_peer, schema::PassedOverT{{}, ending.peer});
    relays_.note_end(ending.peer, was_needed || was_passed_over, Clock::now());
    return;
  }
  // A server that hangs up at once must not be called ever faster.
  const bool has_lasted = shared_.is_connected && Clock::now() - connected_at_ > 1s;
  backoff_ = has_lasted ? 20ms : std::clamp<Clock::duration>(2 * backoff_, 20ms, 2s);
  next_call_ = Clock::now() + backoff_ * std::uniform_int_distribution(50, 100)(jitter_) / 100;
  is_calling_ = false;
  cut_off(ending.code, ending.cause);
  for (const int peer : relays_.linked()) disconnect(peer, "this follower is cut off");
  for (const int peer : readers_) disconnect(peer, "this follower is cut off");
}

void FollowerService::cut_off(ErrorCode code, const std::string& cause) {
  engine_->service.muted = true;
  const bool is_news = shared_.is_connected || shared_.cause.empty() || code != shared_.code;
  // At start-up, an error that calling again will not mend goes to the caller.
  if (is_news && !is_closed_ && (shared_.welcome || code != ErrorCode::mismatch)) {
    local_.log().warn(fmt::format("{} {}: {}; trying again",
                                  shared_.welcome ? "cut off from" : "cannot reach",
                                  name_of(server_peer), cause));
  }
  publish([&] {
    if (std::exchange(shared_.is_connected, false)) shared_.cut_off_at = Clock::now();
    shared_.code = code;
    shared_.cause = cause;
  });
}

std::string FollowerService::objection_to(const schema::WelcomeT& welcome) const {
  if (history() != nullptr && welcome.history == history()->name())
    return "that is now this follower's own address";
  if (!shared_.welcome || shared_.welcome->store_name == welcome.store_name) return {};
  return fmt::format("it now serves store {}, and not {}", quote(welcome.store_name),
                     quote(shared_.welcome->store_name));
}

void FollowerService::welcome(const schema::WelcomeT& welcome) {
  const bool is_new_link = !shared_.is_connected;
  const std::string objection = objection_to(welcome);
  if (std::exchange(last_objection_, objection) != objection && !objection.empty())
    local_.log().warn(fmt::format("not following {}: {}", name_of(server_peer), objection));
  if (!objection.empty()) return disconnect(server_peer, objection);
  const bool has_new_fault =
      !welcome.fault.empty() && (!shared_.welcome || shared_.welcome->fault.empty());
  if (has_new_fault)
    local_.log().warn(
        fmt::format("{} gets no new versions: {}", name_of(server_peer), welcome.fault));
  const bool has_restarted = shared_.welcome && shared_.welcome->history != welcome.history;
  if (is_new_link && shared_.welcome) {
    local_.log().warn(fmt::format("connected to {} again{}", name_of(server_peer),
                                  has_restarted ? ", which has restarted" : ""));
  }
  publish([&] {
    if (has_restarted) shared_.version = 0;
    if (has_new_fault) shared_.faulty_since = Clock::now();
    shared_.welcome = welcome;
    shared_.answered_hails = std::max(shared_.answered_hails, welcome.serial);
    shared_.is_connected = true;
    shared_.connections += is_new_link ? 1 : 0;
  });
  if (!is_new_link) return;
  connected_at_ = Clock::now();
  mesh_->set_lease(std::chrono::milliseconds(welcome.lease_milliseconds));
  engine_->service.muted = false;
  engine_->fetcher.start_over(server_peer);
  relays_.forget_before(Clock::time_point::max());
  reported_progress_.reset();
  sent_hails_ = shared_.answered_hails;
  has_met_ = false;
  meet_if_due();
}

void FollowerService::meet_if_due() {
  if (history() != nullptr && shared_.is_connected && !std::exchange(has_met_, true))
    history()->meet(shared_.welcome.value().history);
}

bool FollowerService::hear(int from, MessageBody& body) {
  if (from != server_peer) {
    // What a relay may say, and what a reader may.
    const bool is_proper = readers_.contains(from)
                               ? body.AsFetchRequest() != nullptr || body.AsUnmapped() != nullptr
                               : body.AsFetchReply() != nullptr || body.AsStillComing() != nullptr;
    if (!is_proper) fail(ErrorCode::transport, "it sent a message that is not its to send");
    return false;
  }
  if (const auto* greeting = body.AsWelcome()) {
    welcome(*greeting);
  } else if (const auto* announcement = body.AsAnnouncement()) {
    if (history() == nullptr || !has_met_) return true;
    history()->hear(from, *announcement);
    engine_->changed.insert(history()->id());
    const std::uint64_t version = history()->known_and_resident().first;
    publish([&] { shared_.version = version; });
  } else if (const auto* sources = body.AsSources()) {
    for (const auto& relay : sources->relays) {
      if ((relay->peer >= first_follower && relay->peer < first_reader) ||
          relay->peer >= first_shard_server)
        relays_.learn(*relay, Clock::now());
    }
    return false;
  } else {
    return false;
  }
  return true;
}

void FollowerService::follow_orders() {
  std::erase_if(orders_, [&](const auto& order) {
    if (!order->wait_for({})) return false;
    if (!order->has_failed()) fetched_version_ = std::max(fetched_version_, order->version);
    return true;
  });
  std::set<std::uint64_t> versions;
  for (const auto& order : orders_) versions.insert(order->version);
  if (std::ranges::equal(versions, fetching_) || history() == nullptr) return;
  fetching_.assign(versions.begin(), versions.end());
  history()->note_fetching(fetching_);
  engine_->changed.insert(history()->id());
}

bool FollowerService::attend() {
  has_had_store_ |= history() != nullptr;
  if (has_had_store_ && history() == nullptr && !is_closed_) close_mesh();
  if (!is_calling_ && !is_closed_ && Clock::now() >= next_call_) {
    mesh_->connect(server_peer, address_);
    is_calling_ = true;
  }
  meet_if_due();

  if (const std::optional<Error> stall = std::exchange(stall_, std::nullopt)) {
    engine_->fetcher.cancel(std::make_exception_ptr(*stall));
    disconnect(server_peer, stall->what());
  }
  const bool has_given_up =
      !shared_.is_connected && Clock::now() - shared_.cut_off_at > reconnection_patience_;
  if (has_given_up && !orders_.empty())
    engine_->fetcher.cancel(
        std::make_exception_ptr(cut_off_error("fetch an array that is not resident")));
  follow_orders();

  std::unique_lock lock(shared_mutex_);
  const std::uint64_t hails = shared_.hails;
  lock.unlock();
  if (shared_.is_connected && std::exchange(sent_hails_, hails) != hails)
    engine_->service.send(server_peer, schema::HailT{{}, hails});
  return false;
}

Clock::duration FollowerService::time_to_rest() const {
  return is_calling_ || is_closed_ ? Clock::duration::max() : next_call_ - Clock::now();
}

void FollowerService::report_progress() {
  for (const auto& [peer, bytes] : std::exchange(engine_->service.bytes_sent, {}))
    bytes_relayed_ += bytes;
  if (history() == nullptr || !has_met_) return;
  const std::array progress{
      std::max(history()->to_server(fetched_version_), history()->known_and_resident().second),
      engine_->service.bytes_received, bytes_relayed_};
  if (std::exchange(reported_progress_, progress) != progress)
    engine_->service.send(server_peer,
                          schema::ProgressT{{}, progress[0], progress[1], progress[2]});
}

void FollowerService::tidy() {
  report_progress();
  relays_.forget_before(Clock::now() - time_out_of_favour);
  constexpr std::size_t most_idle_links = 64;
  const std::vector<int> linked = relays_.linked();
  if (linked.size() > most_idle_links && engine_->fetcher.is_idle())
    disconnect(linked.front(), "it is no longer needed");
}

std::exception_ptr FollowerService::on_failure(ErrorCode code, const std::string& message) {
  close_mesh();
  return ReplicationService::on_failure(code, message);
}

void FollowerService::on_close() noexcept {
  is_closed_ = true;
  cut_off(ErrorCode::invalid_argument, "the follower has been closed");
}

// The rest is for other threads.

Error FollowerService::cut_off_error(std::string_view action) const {
  return {ErrorCode::transport,
          fmt::format(
              "cannot {}: this follower has been cut off from the server at {} for {:.0f} s: {}",
              action, address_, in_seconds(Clock::now() - shared_.cut_off_at), shared_.cause)};
}

void FollowerService::wait_until(FunctionRef<bool()> done, std::chrono::milliseconds timeout,
                                 std::string_view action) {
  for (const Clock::time_point start = Clock::now();; group_.stop_if_interrupted(action)) {
    group_.require_sound();
    std::unique_lock lock(shared_mutex_);
    if (shared_changed_.wait_for(lock, 20ms, done)) return;
    if (Clock::now() - start < timeout) continue;
    fail(ErrorCode::timeout, "{} timed out after {} s, waiting for the server at {}: {}", action,
         in_seconds(timeout), address_,
         shared_.is_connected || shared_.cause.empty() ? "no answer" : shared_.cause);
  }
}

std::string FollowerService::wait_for_server(std::chrono::milliseconds timeout) {
  std::string name;
  const auto is_welcome = [&] {
    if (shared_.welcome) name = shared_.welcome->store_name;
    if (!shared_.welcome && shared_.code == ErrorCode::mismatch)
      fail(ErrorCode::mismatch, "cannot follow {}: {}", address_, shared_.cause);
    return shared_.welcome.has_value();
  };
  wait_until(is_welcome, timeout, "a follower's start-up (REPLIQ_START_TIMEOUT)");
  return name;
}

void FollowerService::wait_for_first_version(std::chrono::milliseconds timeout) {
  wait_until([&] { return shared_.version >= shared_.welcome.value().version; }, timeout,
             "a follower's start-up (REPLIQ_START_TIMEOUT)");
}

void FollowerService::sync() {
  group_.require_open("a sync");
  std::uint64_t hail = 0;
  publish([&] { hail = ++shared_.hails; });
  wake();
  const auto has_version = [&] {
    if (!shared_.is_connected && Clock::now() - shared_.cut_off_at > reconnection_patience_)
      throw cut_off_error("sync");
    if (shared_.answered_hails >= hail && !shared_.welcome.value().fault.empty()) {
      fail(ErrorCode::transport, "cannot sync: the server at {} gets no new versions: {}", address_,
           shared_.welcome.value().fault);
    }
    return shared_.answered_hails >= hail && shared_.version >= shared_.welcome.value().version;
  };
  wait_until(has_version, group_.timeout(), "a sync");
}

ConnectionStatus FollowerService::connection() const {
  if (group_.is_forked()) return {.cause = "this process was forked from the follower's"};
  const std::lock_guard lock(shared_mutex_);
  ConnectionStatus status{.server_version = shared_.version,
                          .reconnections = shared_.connections - 1};
  const std::string& fault = shared_.welcome.value().fault;
  status.connected = shared_.is_connected && fault.empty();
  if (status.connected) return status;
  status.cause = shared_.is_connected ? "the server gets no new versions: " + fault : shared_.cause;
  status.seconds_cut_off =
      in_seconds(Clock::now() - (shared_.is_connected ? shared_.faulty_since : shared_.cut_off_at));
  return status;
}

}  // namespace repliq::detail
