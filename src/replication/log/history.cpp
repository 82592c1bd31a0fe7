#include "replication/log/history.hpp"

#include <map>

#include "core/ranges.hpp"
#include "replication/log/pinned_bytes.hpp"
#include "replication/service.hpp"

namespace repliq::detail {
namespace {

constexpr std::chrono::milliseconds watch_period(20);

}  // namespace

History::History(const Replicator& replicator, std::uint64_t key, int writer, bool is_lazy,
                 std::shared_ptr<Head> head, std::weak_ptr<Fallbacks> fallbacks)
    : local_(*replicator.local),
      id_(replicator.stores_made),
      key_(key),
      ranks_(replicator.follows ? server_peer + 1 : replicator.group->ranks()),
      is_lazy_(is_lazy),
      head_(std::move(head)),
      fallbacks_(std::move(fallbacks)),
      bases_(replicator.bases),
      keeps_bases_(is_lazy &&
                   may_code(local_.settings.deltas, replicator.group->peers().nodes() > 1) &&
                   replicator.group->fabric().devices.topology.domains() > 1),
      service_(is_lazy ? replicator.service.get() : nullptr),
      newest_(head_->get()->emptied()),
      log_(replicator.group->rank(), ranks_, writer, newest_, is_lazy) {
  if (!replicator.follows) return;
  following_.emplace(Following{});
  keeps_bases_ = local_.settings.deltas != Deltas::off;
}

void History::start() {
  const Lock lock(mutex_);
  if (head_->number() == 0) install(newest_);
  if (service_ != nullptr) service_->add(shared_from_this());
}

void History::resume(const VersionRef& version, const std::set<int>& owners) {
  const Lock lock(mutex_);
  log_.add_keepers(owners);
  log_.unpin(0);
  hand_over(log_.writer(), version);
}

std::uint64_t History::epoch_start() const {
  const Lock lock(mutex_);
  return log_.epoch_start();
}

Update History::list_changes(const Proposal& proposal, std::uint64_t base) const {
  Update update = detail::list_changes(proposal.version, base, local_.directory);
  const auto add_if_gone = [&](const std::string& name) {
    if (proposal.version->arrays.find(name) == nullptr) update.erased.emplace_back(name);
  };
  std::ranges::for_each(erased_, add_if_gone);
  std::ranges::for_each(proposal.erased, add_if_gone);
  return update;
}

Update History::read_manifest(const Message& manifest, const Version& base) const {
  return detail::read_manifest(manifest, base,
                               {key_, ranks_, following_ ? following_->numbering.offset() : 0},
                               local_.pools, local_.directory);
}

Message History::manifest_between(std::uint64_t base, std::uint64_t version) const {
  const VersionRef from = base > 0 ? as_version(log_.kept().at(base)) : nullptr;
  return write_manifest(
      list_changes_from(from.get(), as_version(log_.kept().at(version)), local_.directory));
}

void History::note_bases(const Version& previous) {
  for (const Revision* added : stored_values(newest_->arrays.set_after(previous.number())))
    bases_->note_added(*added->pack);
  std::vector<VersionRef> held_for_idle;
  for (const VersionLog* log : {&std::as_const(log_), audience_ ? &audience_->log() : nullptr}) {
    if (log == nullptr) continue;
    for (const std::uint64_t version : log->idle_versions())
      held_for_idle.push_back(as_version(log->kept().at(version)));
  }
  for (const Revision* dropped : newest_->arrays.dropped_from(previous.arrays)) {
    const auto held_elsewhere = [&] {
      std::set<const Pack*> values{dropped->pack};
      for (const VersionRef& version : held_for_idle) {
        if (const Revision* old = version->arrays.find(dropped->name)) values.insert(old->pack);
      }
      return values.size();
    };
    for_each_stored(*dropped, [&](const Revision& stored) {
      bases_->note_dropped(*stored.pack, held_elsewhere);
    });
  }
}

/// A lazy store's head, and each snapshot of it, is a pin: a pointer of its own that says when it
/// has gone.
void History::install(VersionRef version) {
  const VersionRef previous = std::exchange(newest_, version);
  if (following_) following_->resident.add(version);
  if (audience_) {
    audience_->commit(version);
    keep_for_followers();
    wake_publisher_();
  }
  if (keeps_bases_) note_bases(*previous);
  if (!is_lazy_) return head_->set(std::move(version));
  if (const auto fallbacks = fallbacks_.lock()) fallbacks->add(version);
  const Version* pinned = version.get();
  head_->set({pinned, [version = std::move(version), self = weak_from_this(),
                       fallbacks = fallbacks_](const Version*) mutable {
                if (const auto kept = fallbacks.lock()) kept->note_released(version);
                const std::uint64_t number = std::exchange(version, nullptr)->number();
                if (const auto history = self.lock()) history->unpin(number);
              }});
  if (service_ != nullptr) fetch_moved_arrays(*previous);
}

/// An array that this rank had, and that the writer has only moved to a new pack, should stay here.
void History::fetch_moved_arrays(const Version& previous) const try {
  std::map<std::size_t, std::set<std::shared_ptr<Pack>>> by_replica;
  for (const Revision* array : newest_->arrays.set_after(previous.number())) {
    if (array->pack->moved_values.empty() || array->pack->filled_replica()) continue;
    const Revision* old = previous.arrays.find(array->name);
    if (const auto had = old != nullptr ? old->pack->filled_replica() : std::nullopt)
      by_replica[*had].insert(array->pack->shared_from_this());
  }
  for (const auto& [replica, packs] : by_replica) {
    service_->submit(std::make_shared<FetchOrder>(head_->get(), Packs(packs.begin(), packs.end()),
                                                  std::vector{replica}, false));
  }
} catch (const Error&) {
  // The group is ending, and a read will say so.
}

void History::unpin(std::uint64_t version) noexcept {
  const Lock lock(mutex_);
  log_.unpin(version);
  notify();
}

void History::notify() {
  if (service_ != nullptr) {
    service_->note_change(id_);
  } else {
    log_.take_outbox(Clock::now());
  }
}

void History::check_pins(const Version& next, std::size_t limit) const {
  if (limit == unlimited) return;
  // A read pins its version for a moment, and word of the end of that may be on its way.
  const Clock::time_point start = Clock::now();
  auto [bytes, oldest] = pinned_beside(next);
  while (bytes > limit && Clock::now() - start < std::chrono::milliseconds(200)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    std::tie(bytes, oldest) = pinned_beside(next);
  }
  if (bytes > limit) {
    fail(ErrorCode::pin_limit,
         "cannot commit to store {}: snapshots would pin {}, and the limit is {}; the oldest is of "
         "{}",
         quote(*next.store_name), format_size(bytes), format_size(limit), oldest);
  }
}

std::pair<std::size_t, std::string> History::pinned_beside(const Version& next) const {
  const Lock lock(mutex_);
  std::map<std::uint64_t, std::vector<int>> pinners;
  for (const auto& [rank, version] : log_.old_pins()) pinners[version].push_back(rank);

  PinnedBytes pinned(next);
  std::string culprit;
  for (const auto& [version, ranks] : pinners) {
    // One from before this rank became the writer may be known only by an earlier one, or not at
    // all.
    const auto after = log_.kept().upper_bound(version);
    if (after == log_.kept().begin()) continue;
    pinned.add(*as_version(std::prev(after)->second));
    if (culprit.empty() && pinned.total() > 0)
      culprit = fmt::format("version {}, on {}", version, name_ranks(ranks));
  }
  return {pinned.total(), culprit};
}

void History::commit(Proposal proposal) {
  const Lock lock(mutex_);
  if (!is_lazy_ && ranks_ > 1) erased_.insert(proposal.erased.begin(), proposal.erased.end());
  log_.commit(proposal.version->number(), proposal.version);
  install(std::move(proposal.version));
  notify();
}

void History::hand_over(int writer, VersionRef version, const std::set<int>& owners) {
  const Lock lock(mutex_);
  log_.add_keepers(owners);
  shard_owners_.insert(owners.begin(), owners.end());
  erased_.clear();
  const VersionRef& next = version ? version : newest_;
  log_.hand_over(writer, next->number(), next);
  if (version) install(std::move(version));
  notify();
}

void History::leave() noexcept {
  const Lock lock(mutex_);
  log_.leave();
  newest_ = nullptr;
  head_->set(nullptr);
  bases_->forget_store(key_);
  notify();
}

void History::hear(int from, const schema::ReportT& message) {
  const Lock lock(mutex_);
  log_.receive(from, from_message(message));
}

void History::hear(int /*from*/, const schema::AnnouncementT& message) {
  const Lock lock(mutex_);
  Announcement announcement = from_message(message);
  if (following_)
    announcement = following_->numbering.from_server(announcement, newest_ ? newest_->number() : 0);
  Update update;
  if (log_.brings_version(announcement)) {
    update = read_manifest(message.manifest, *newest_);
    if (update.version->number() != announcement.version ||
        (announcement.base != 0 && announcement.base != newest_->number()))
      fail(ErrorCode::transport, "an announcement does not follow from this reader's version");
  }
  log_.receive(announcement, update.version);
  if (!update.version) return;
  local_.traffic().unfetched_bytes += following_ ? static_cast<std::int64_t>(update.bytes)
                                                 : update.version->bytes_written_since(*newest_);
  install(std::move(update.version));
}

void History::watch_head() {
  if (is_watched_) return;
  const Lock lock(mutex_);
  if (service_ == nullptr) return;
  is_watched_ = true;
  watched_until_ = Clock::now() + watch_period;
  notify();
}

void History::look_at_head(Clock::time_point now) {
  // Cleared first, so that a snapshot which this look misses sets it again.
  if (!is_watched_.exchange(false)) return;
  Uses uses = log_.uses();
  const bool is_held = head_->read([](const VersionRef& head) { return head.use_count() > 1; });
  if (is_held) {
    uses.pins_head = true;
  } else if (uses.pins_head && now >= next_release_) {
    uses.pins_head = false;
    next_release_ = now + watch_period;
  }
  if (uses.pins_head || now < watched_until_) is_watched_ = true;
  log_.set_uses(std::move(uses));
}

bool History::speak(ServiceContext& service) {
  const Lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  look_at_head(now);
  auto [announcements, report] = log_.take_outbox(now);
  if (report && following_) report = report_to_server(*report);
  if (report) service.send(log_.writer(), to_message(id_, *report));
  std::map<std::pair<std::uint64_t, std::uint64_t>, Message> manifests;
  for (const auto& [rank, announcement] : announcements) {
    const auto [entry, is_new] = manifests.try_emplace({announcement.base, announcement.version});
    if (is_new && announcement.version > announcement.base)
      entry->second = manifest_between(announcement.base, announcement.version);
    service.send(rank, to_message(id_, announcement, entry->second));
  }
  return report || !announcements.empty();
}

bool History::needs_watching() const {
  const Lock lock(mutex_);
  return is_watched_ || log_.awaits_lapse();
}

bool History::finished() const {
  const Lock lock(mutex_);
  return log_.finished();
}

void History::detach() {
  const Lock lock(mutex_);
  service_ = nullptr;
  bases_->forget_store(key_);
}

}  // namespace repliq::detail
