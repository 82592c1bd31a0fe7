#include "replication/log/history.hpp"

#include <map>
#include <unordered_set>

#include "core/ranges.hpp"
#include "model/manifest.hpp"
#include "replication/service.hpp"

namespace repliq::detail {
namespace {

const Version& as_version(const VersionLog::Contents& contents) {
  return *static_cast<const Version*>(contents.get());
}

MessageWriter write_report(std::uint64_t store, const Report& report) {
  MessageWriter writer = begin_message(MessageKind::report);
  writer.put(store).put(report.epoch).put(report.serial).put(report.head).put(report.left);
  writer.put_list(report.pins);
  return writer;
}

Report read_report(MessageReader& reader) {
  return {.epoch = reader.get<std::uint64_t>(),
          .serial = reader.get<std::uint64_t>(),
          .head = reader.get<std::uint64_t>(),
          .left = reader.get<bool>(),
          .pins = reader.get_list<std::uint64_t>()};
}

MessageWriter write_announcement(std::uint64_t store, const Announcement& announcement) {
  const auto& [epoch, serial, base, version, wanted] = announcement;
  MessageWriter writer = begin_message(MessageKind::announcement);
  writer.put(store).put(epoch).put(serial).put(base).put(version).put(wanted.has_value());
  if (wanted) writer.put(wanted->below).put_list(wanted->versions);
  return writer;
}

Announcement read_announcement(MessageReader& reader) {
  Announcement announcement{.epoch = reader.get<std::uint64_t>(),
                            .serial = reader.get<std::uint64_t>(),
                            .base = reader.get<std::uint64_t>(),
                            .version = reader.get<std::uint64_t>()};
  if (reader.get<bool>())
    announcement.wanted = {reader.get<std::uint64_t>(), reader.get_list<std::uint64_t>()};
  return announcement;
}

}  // namespace

History::History(const Replicator& replicator, std::uint64_t store, int writer,
                 std::shared_ptr<Head> head)
    : store_(store),
      head_(std::move(head)),
      bases_(replicator.bases),
      keeps_bases_(deltas_pay(*replicator.local, replicator.group->peers().nodes() > 1) &&
                   replicator.group->fabric().topology.domains() > 1),
      service_(replicator.service.get()),
      newest_(head_->get()),
      log_(replicator.group->rank(), replicator.group->peers().ranks(), writer, newest_) {}

void History::start() {
  const Lock lock(mutex_);
  install(newest_);
  if (service_ != nullptr) service_->add(shared_from_this());
}

/// The head, and each snapshot of it, is a pin: a pointer of its own that says when it has gone.
void History::install(VersionRef version) {
  if (keeps_bases_) {
    for (const Revision* added : version->arrays.set_after(newest_->number()))
      bases_->note_added(*added->pack);
    for (const Revision* dropped : version->arrays.dropped_from(newest_->arrays))
      bases_->note_dropped(*dropped->pack);
  }
  newest_ = version;
  const Version* pinned = version.get();
  head_->set(
      {pinned, [version = std::move(version), self = weak_from_this()](const Version*) mutable {
         const std::uint64_t number = std::exchange(version, nullptr)->number();
         if (const auto history = self.lock()) history->unpin(number);
       }});
}

void History::unpin(std::uint64_t version) noexcept {
  const Lock lock(mutex_);
  log_.unpin(version);
  notify();
}

void History::notify() {
  if (service_ != nullptr) {
    service_->note_change(store_);
  } else {
    log_.take_outbox();
  }
}

void History::check_pins(const Version& next, std::size_t limit,
                         const std::string& store_name) const {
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
         quote(store_name), format_size(bytes), format_size(limit), oldest);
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
    // A renamed array keeps its pack.
    for (const Revision* added : next.arrays.set_after(pinned.number()))
      counted.insert(added->pack);
    for (const Revision* revision : next.arrays.dropped_from(pinned.arrays)) {
      if (counted.insert(revision->pack).second) bytes += revision->bytes;
    }
    if (culprit.empty() && bytes > 0)
      culprit = fmt::format("version {}, on {}", version, name_ranks(ranks));
  }
  return {bytes, culprit};
}

void History::commit(VersionRef version) {
  const Lock lock(mutex_);
  log_.commit(version->number(), version);
  install(std::move(version));
  notify();
}

void History::hand_over(int writer, VersionRef version) {
  const Lock lock(mutex_);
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
  bases_->forget_store(store_);
  notify();
}

void History::hear(ServiceContext& service, int from, MessageKind kind, MessageReader& reader) {
  const Lock lock(mutex_);
  if (kind == MessageKind::report) return log_.receive(from, read_report(reader));
  const Announcement announcement = read_announcement(reader);
  VersionRef version;
  if (log_.brings_version(announcement)) {
    version = read_description(reader.get_text(), *newest_, store_, service.local.pools,
                               service.local.directory);
  }
  log_.receive(announcement, version);
  if (!version) return;
  service.local.traffic().unfetched_bytes += version->bytes_written_since(*newest_);
  install(std::move(version));
}

bool History::speak(ServiceContext& service) {
  const Lock lock(mutex_);
  const VersionLog::Outbox outbox = log_.take_outbox();
  if (const auto& report = outbox.report) {
    service.send(log_.writer(), write_report(store_, *report).take());
  }
  std::map<std::uint64_t, Message> changes_since;
  for (const auto& [rank, announcement] : outbox.announcements) {
    MessageWriter writer = write_announcement(store_, announcement);
    if (announcement.version > announcement.base) {
      Message& changes = changes_since[announcement.base];
      if (changes.empty()) {
        changes = write_description(as_version(log_.kept().at(announcement.version)),
                                    as_version(log_.kept().at(announcement.base)));
      }
      writer.put_text(changes);
    }
    service.send(rank, writer.take());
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
  bases_->forget_store(store_);
}

}  // namespace repliq::detail
