#include "replication/follow/publisher.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "model/commit_digests.hpp"
#include "replication/follow/status.hpp"

namespace repliq::detail {

Publisher::Publisher(const Replicator& replicator, std::shared_ptr<History> history,
                     std::uint64_t key, std::string_view address, const std::string& token,
                     const ServeOptions& options)
    : MeshService(*replicator.local, *replicator.group,
                  {.token = token,
                   .first_caller = first_follower,
                   .describe = [this] { return write_status(status()); }}),
      replicator_(replicator),
      history_(std::move(history)),
      lease_(options.lease),
      own_node_(node_of(mesh_->card())),
      shard_owners_(replicator.service ? replicator.service->shard_servers() : nullptr,
                    group_.rank(),
                    {{},
                     history_->id(),
                     unique_number(),
                     token,
                     host_of(address),
                     static_cast<std::uint32_t>(lease_.count())}) {
  mesh_->set_lease(lease_);
  try {
    history_->open_to_followers(options.pin_limit, [this] { wake(); });
    start_with(replicator.bases, server_peer, {Path::network}, key);
    const std::lock_guard lock(status_mutex_);
    address_ = mesh_->listen(address);
  } catch (...) {
    stop();
    history_->close_to_followers();
    throw;
  }
}

std::string Publisher::name_of(int peer) const {
  const auto found = followers_.find(peer);
  return found != followers_.end() ? "follower " + quote(found->second.name) : "a follower";
}

std::optional<Holders::Place> Publisher::place_of(int peer) const {
  if (peer == server_peer) return Holders::Place{own_node_};
  if (peer >= first_shard_server)
    return Holders::Place{shard_owners_.server_of(peer - first_shard_server)->node};
  const auto found = followers_.find(peer);
  if (found == followers_.end()) return std::nullopt;
  const Follower& follower = found->second;
  return follower.passed_over_until ? Holders::Place{follower.place.node, false, false}
                                    : follower.place;
}

std::optional<int> Publisher::origin_of(const Pack& pack, int reader) const {
  const schema::ShardServerAddressT* server = shard_owners_.server_of(pack.owner);
  if (server == nullptr ||
      (server->is_on_loopback && server->node != followers_.at(reader).place.node))
    return std::nullopt;
  return first_shard_server + pack.owner;
}

void Publisher::introduce(int reader, schema::SourcesT& sources) const {
  std::set<int> named;
  for (const schema::Assignment& assignment : sources.assignments)
    named.insert(assignment.source());
  for (const int peer : named) {
    const Card* card = card_of(peer);
    const auto* server =
        peer >= first_shard_server ? shard_owners_.server_of(peer - first_shard_server) : nullptr;
    if (card == nullptr && server == nullptr) continue;
    const bool is_near = place_of(peer).value().node == followers_.at(reader).place.node;
    sources.relays.push_back(std::make_unique<schema::RelayT>(
        card != nullptr ? schema::RelayT{{}, peer, card->nonce, address_on(*card), is_near}
                        : schema::RelayT{{}, peer, server->nonce, server->address, is_near}));
  }
}

bool Publisher::obtain(const std::shared_ptr<Pack>& pack) try {
  if (pack->is_lost) throw Unavailable("it was lost with the only rank that had it");
  if (!replicator_.service) return false;
  auto entry = orders_.find(pack->id);
  if (entry == orders_.end()) {
    auto order = std::make_shared<FetchOrder>(nullptr, Packs{pack},
                                              std::vector{pack->host_replica()}, false);
    replicator_.service->submit(order);
    entry = orders_.emplace(pack->id, std::move(order)).first;
  }
  if (entry->second->wait_for({})) entry->second->throw_if_failed();
  return true;
} catch (const Error& error) {
  if (error.code() != ErrorCode::evicted) throw Unavailable(error.what());
  return false;
}

void Publisher::on_opening(int peer, const Card& card) {
  const bool listens = !address_on(card).empty();
  std::unique_lock lock(status_mutex_);
  followers_[peer] = {card.name.substr(0, longest_follower_name),
                      {node_of(card), listens, listens && !listens_on_loopback(card)}};
  lock.unlock();
  local_.log().info(name_of(peer) + " has joined");
  welcome(peer, 0);
}

void Publisher::welcome(int peer, std::uint64_t serial) {
  history_->with_audience([&](const Audience& audience) {
    engine_->service.send(peer, schema::WelcomeT{{},
                                                 serial,
                                                 *audience.head()->store_name,
                                                 history_->name(),
                                                 audience.head()->number(),
                                                 static_cast<std::uint32_t>(lease_.count()),
                                                 fault_});
  });
}

void Publisher::look_for_fault() {
  std::string fault = replicator_.service ? replicator_.service->why_cut_off() : "";
  try {
    group_.require_sound();
  } catch (const Error& error) {
    fault = error.what();
  }
  if (fault.empty() == fault_.empty()) return;
  std::unique_lock lock(status_mutex_);
  fault_ = std::move(fault);
  lock.unlock();
  for (const auto& [peer, follower] : followers_) welcome(peer, 0);
}

void Publisher::on_ending(const Mesh::Change& ending, bool /*was_needed*/) {
  if (!followers_.contains(ending.peer)) return;
  local_.log().write(ending.outstayed_lease ? LogLevel::warn : LogLevel::info,
                     fmt::format("{} {}: {}", name_of(ending.peer),
                                 ending.outstayed_lease ? "is evicted" : "has left", ending.cause));
  history_->with_audience([&](Audience& audience) { audience.remove(ending.peer); });
  history_->forget_follower(reader_number(ending.peer));
  shard_owners_.forget_follower(reader_number(ending.peer));
  const std::lock_guard lock(status_mutex_);
  followers_.erase(ending.peer);
  evictions_ += ending.outstayed_lease ? 1 : 0;
}

bool Publisher::hear(int from, MessageBody& body) {
  if (const auto* report = body.AsReport()) {
    history_->with_audience(
        [&](Audience& audience) { audience.hear(from, from_message(*report)); });
  } else if (const auto* hail = body.AsHail()) {
    look_for_fault();
    welcome(from, hail->serial);
  } else if (const auto* progress = body.AsProgress()) {
    const std::lock_guard lock(status_mutex_);
    followers_.at(from).progress = *progress;
  } else if (const auto* complaint = body.AsPassedOver()) {
    const std::lock_guard lock(status_mutex_);
    if (const auto relay = followers_.find(complaint->peer); relay != followers_.end())
      relay->second.passed_over_until = Clock::now() + time_out_of_favour;
  } else if (const auto* received = body.AsReceived()) {
    Packs packs;
    for (const std::uint64_t id : received->packs) {
      if (auto pack = engine_->service.find_pack(id)) packs.push_back(std::move(pack));
    }
    shard_owners_.note_bases(reader_number(from), packs);
    return false;
  } else {
    return false;
  }
  return true;
}

void Publisher::note_eviction(const Audience::Eviction& eviction) {
  const std::size_t others = std::max<std::size_t>(eviction.followers.size(), 1) - 1;
  local_.log().warn(
      fmt::format("version {} is evicted, as followers may pin no more than {}; {}{} held it",
                  eviction.version, format_size(eviction.limit),
                  name_of(eviction.followers.empty() ? no_rank : eviction.followers[0]),
                  others > 0 ? fmt::format(" and {} more", others) : ""));
  const std::lock_guard lock(status_mutex_);
  evictions_ += others + 1;
}

void Publisher::queue(const Audience::News& news) {
  const std::pair key(news.announcement.version, news.announcement.base);
  auto entry = outgoing_.find(key);
  if (entry == outgoing_.end()) {
    Update update = list_changes_from(news.base.get(), news.version, local_.directory, server_peer);
    Packs unknown = update.packs;
    std::erase_if(unknown,
                  [](const auto& pack) { return pack->knows_values || pack->has_lost_digests; });
    if (!unknown.empty()) replicator_.service->ask_for_digests(unknown);
    entry = outgoing_.emplace(key, Outgoing{news.base, std::move(update)}).first;
  }
  entry->second.waiting.emplace_back(news.follower, news.announcement);
}

bool Publisher::announce() {
  bool has_announced = false;
  for (auto& [key, outgoing] : outgoing_) {
    if (outgoing.manifest.empty()) {
      // After a failure of the job no more digests will come, and what is here can still be served.
      const auto is_ready = [](const auto& pack) {
        return pack->knows_values ? has_digests(*pack) : pack->has_lost_digests;
      };
      const bool must_wait =
          shard_owners_.is_waiting() || !std::ranges::all_of(outgoing.update.packs, is_ready);
      if (must_wait && !group_.failed()) continue;
      outgoing.manifest = write_manifest(std::exchange(outgoing.update, {}));
      outgoing.base = nullptr;
    }
    for (const auto& [follower, announcement] : std::exchange(outgoing.waiting, {})) {
      engine_->service.send(follower, to_message(0, announcement, outgoing.manifest));
      has_announced = true;
    }
  }
  return has_announced;
}

bool Publisher::attend() {
  std::vector<Audience::Eviction> evictions;
  std::vector<Audience::News> all_news;
  history_->with_audience([&](Audience& audience) {
    all_news = audience.take_news(Clock::now());
    evictions = audience.enforce_limit();
  });
  for (const Audience::Eviction& eviction : evictions) note_eviction(eviction);
  for (const Audience::News& news : all_news) queue(news);
  if (!outgoing_.empty()) shard_owners_.keep_open(history_->shard_owners());

  for (const auto& [peer, bytes] : std::exchange(engine_->service.bytes_sent, {})) {
    const std::lock_guard lock(status_mutex_);
    bytes_sent_ += bytes;
    if (const auto found = followers_.find(peer); found != followers_.end())
      found->second.bytes_sent += bytes;
  }
  return announce();
}

Clock::duration Publisher::time_to_rest() const {
  const bool awaits_digests = std::ranges::any_of(
      outgoing_, [](const auto& entry) { return entry.second.manifest.empty(); });
  return awaits_digests ? Clock::duration() : VersionLog::grace / 8;
}

void Publisher::tidy() {
  look_for_fault();
  std::erase_if(outgoing_, [](const auto& entry) { return !entry.second.manifest.empty(); });
  std::erase_if(orders_, [](const auto& entry) { return entry.second->wait_for({}); });
  const std::lock_guard lock(status_mutex_);
  for (auto& [peer, follower] : followers_) {
    if (follower.passed_over_until < Clock::now()) follower.passed_over_until.reset();
  }
}

std::exception_ptr Publisher::on_failure(ErrorCode code, const std::string& message) {
  local_.log().error(fmt::format("no longer serving at {}: {}", address_, message));
  close_mesh();
  return std::make_exception_ptr(Error(code, message));
}

void Publisher::on_close() noexcept {
  history_->close_to_followers();
  shard_owners_.close();
  outgoing_.clear();
  orders_.clear();
  for (const auto& [peer, follower] : followers_) history_->forget_follower(reader_number(peer));
  const std::lock_guard lock(status_mutex_);
  followers_.clear();
}

ServerStatus Publisher::status() const {
  std::unique_lock lock(status_mutex_);
  ServerStatus status{
      .address = address_, .bytes_sent = bytes_sent_, .evictions = evictions_, .fault = fault_};
  for (const auto& [peer, follower] : followers_) {
    status.followers.push_back({.id = static_cast<std::uint64_t>(peer),
                                .name = follower.name,
                                .fetched_version = follower.progress.fetched_version,
                                .bytes_from_server = follower.bytes_sent,
                                .bytes_received = follower.progress.bytes_received,
                                .bytes_relayed = follower.progress.bytes_relayed,
                                .seconds_silent = in_seconds(mesh_->silence_of(peer))});
  }
  lock.unlock();
  std::ranges::sort(status.followers, {}, &FollowerStatus::id);

  VersionRef head;
  history_->with_audience([&](const Audience& audience) {
    head = audience.head();
    status.pinned_bytes = audience.pinned_bytes();
    for (FollowerStatus& follower : status.followers) {
      if (const Report* report = audience.log().report_of(static_cast<int>(follower.id))) {
        follower.version = report->head;
        follower.pins = report->pins.size() - std::ranges::count(report->pins, report->head) +
                        (report->uses.pins_head ? 1 : 0);
      }
      follower.lag = head->number() - std::min(head->number(), follower.fetched_version);
    }
  });
  if (!head) reject("the store is no longer served at {}", status.address);
  status.store = *head->store_name;
  status.version = head->number();
  status.arrays = head->arrays.size();
  status.bytes = bytes_of_arrays(*head);
  return status;
}

}  // namespace repliq::detail
