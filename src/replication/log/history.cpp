#include "replication/log/history.hpp"

#include <map>

#include "core/ranges.hpp"
#include "replication/service.hpp"

namespace repliq::detail {
namespace {

const Version& as_version(const VersionLog::Contents& contents) {
  return *static_cast<const Version*>(contents.get());
}

}  // namespace

History::History(const Replicator& replicator, std::uint64_t key, int writer, bool is_lazy,
                 std::shared_ptr<Head> head)
    : local_(*replicator.local),
      id_(replicator.stores_made),
      key_(key),
      ranks_(replicator.group->ranks()),
      is_lazy_(is_lazy),
      head_(std::move(head)),
      bases_(replicator.bases),
      keeps_bases_(is_lazy &&
                   may_code(local_.settings.deltas, replicator.group->peers().nodes() > 1) &&
                   replicator.group->fabric().devices.topology.domains() > 1),
      service_(is_lazy ? replicator.service.get() : nullptr),
      newest_(head_->get()->emptied()),
      log_(replicator.group->rank(), ranks_, writer, newest_, is_lazy) {}

void History::start() {
  const Lock lock(mutex_);
  if (head_->number() == 0) install(newest_);
  if (service_ != nullptr) service_->add(shared_from_this());
}

void History::resume(const VersionRef& version, const std::set<int>& owners) {
  const Lock lock(mutex_);
  const int writer = log_.writer();
  // As former writers, they keep their packs for as long as other ranks may ask.
  for (const int owner : owners) log_.hand_over(owner, version->number(), version);
  log_.unpin(0);
  hand_over(writer, version);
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
  return detail::read_manifest(manifest, base, key_, ranks_, local_.pools, local_.directory);
}

Message History::manifest_between(std::uint64_t base, std::uint64_t version) const {
  const auto next = std::static_pointer_cast<const Version>(log_.kept().at(version));
  Update update = detail::list_changes(next, base, local_.directory);
  for (const Revision* dropped :
       next->arrays.dropped_from(as_version(log_.kept().at(base)).arrays)) {
    if (next->arrays.find(dropped->name) == nullptr) update.erased.push_back(dropped->name);
  }
  return write_manifest(update);
}

/// A lazy store's head, and each snapshot of it, is a pin: a pointer of its own that says when it
/// has gone.
void History::install(VersionRef version) {
  if (keeps_bases_) {
    for (const Revision* added : version->arrays.set_after(newest_->number()))
      bases_->note_added(*added->pack);
    for (const Revision* dropped : version->arrays.dropped_from(newest_->arrays))
      bases_->note_dropped(*dropped->pack);
  }
  const VersionRef previous = std::exchange(newest_, version);
  if (!is_lazy_) return head_->set(std::move(version));
  const Version* pinned = version.get();
  head_->set(
      {pinned, [version = std::move(version), self = weak_from_this()](const Version*) mutable {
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
    log_.take_outbox();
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

  std::unordered_set<const Pack*> counted;
  std::size_t bytes = 0;
  std::string culprit;
  for (const auto& [version, ranks] : pinners) {
    // One from before this rank became the writer may be known only by an earlier one, or not at
    // all.
    const auto after = log_.kept().upper_bound(version);
    if (after == log_.kept().begin()) continue;
    const Version& pinned = as_version(std::prev(after)->second);
    const std::vector<const Revision*> dropped = next.arrays.dropped_from(pinned.arrays);
    // A pack lives on under a new name, and one of small arrays with any of them.
    const bool any_small = std::ranges::any_of(
        dropped, [](const Revision* array) { return array->bytes < array->pack->bytes; });
    for (const Revision* kept : next.arrays.set_after(any_small ? 0 : pinned.number()))
      counted.insert(kept->pack);
    for (const Revision* array : dropped) {
      if (counted.insert(array->pack).second) bytes += array->pack->bytes;
    }
    if (culprit.empty() && bytes > 0)
      culprit = fmt::format("version {}, on {}", version, name_ranks(ranks));
  }
  return {bytes, culprit};
}

void History::commit(Proposal proposal) {
  const Lock lock(mutex_);
  if (!is_lazy_ && ranks_ > 1) erased_.insert(proposal.erased.begin(), proposal.erased.end());
  log_.commit(proposal.version->number(), proposal.version);
  install(std::move(proposal.version));
  notify();
}

void History::hand_over(int writer, VersionRef version) {
  const Lock lock(mutex_);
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
  log_.receive(from, {message.epoch, message.serial, message.head, message.left, message.pins});
}

void History::hear(int /*from*/, const schema::AnnouncementT& message) {
  const Lock lock(mutex_);
  Announcement announcement{message.epoch, message.serial, message.base, message.version};
  if (message.says_what_is_wanted)
    announcement.wanted = {message.wanted_below, message.wanted_versions};
  VersionRef version;
  if (log_.brings_version(announcement))
    version = read_manifest(message.manifest, *newest_).version;
  log_.receive(announcement, version);
  if (!version) return;
  local_.traffic().unfetched_bytes += version->bytes_written_since(*newest_);
  install(std::move(version));
}

bool History::speak(ServiceContext& service) {
  const Lock lock(mutex_);
  const VersionLog::Outbox outbox = log_.take_outbox();
  if (outbox.report) {
    const auto& [epoch, serial, head, left, pins] = *outbox.report;
    service.send(log_.writer(), schema::ReportT{{}, id_, epoch, serial, head, left, pins});
  }
  std::map<std::uint64_t, Message> manifests;
  for (const auto& [rank, announcement] : outbox.announcements) {
    const auto& [epoch, serial, base, version, wanted] = announcement;
    if (version > base && !manifests.contains(base))
      manifests[base] = manifest_between(base, version);
    const auto [below, versions] = wanted.value_or(Wanted{});
    service.send(rank, schema::AnnouncementT{{},
                                             id_,
                                             epoch,
                                             serial,
                                             base,
                                             version,
                                             wanted.has_value(),
                                             below,
                                             versions,
                                             version > base ? manifests[base] : ""});
  }
  return outbox.report || !outbox.announcements.empty();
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
