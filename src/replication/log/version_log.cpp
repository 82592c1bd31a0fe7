#include "replication/log/version_log.hpp"

#include <algorithm>

namespace repliq::detail {

VersionLog::VersionLog(int rank, int ranks, int writer, Contents empty, bool is_lazy)
    : rank_(rank), ranks_(ranks), writer_(writer), is_lazy_(is_lazy), keepers_{writer} {
  if (!is_writer() || !is_lazy) return;
  kept_[0] = std::move(empty);
  expect_readers({.last = {.pins = {0}}});
}

void VersionLog::expect_readers(const Reader& each) {
  for (int rank = 0; rank < ranks_; ++rank) {
    if (rank != rank_) count(readers_[rank] = each, 1);
  }
}

bool VersionLog::Reader::is_idle() const noexcept {
  return !last.left && !last.uses.pins_head && last.uses.served.empty() &&
         std::ranges::count(last.pins, last.head) == std::ssize(last.pins);
}

void VersionLog::install(std::uint64_t version, Contents contents) {
  head_ = version;
  if (!is_lazy_) return;
  if (keepers_.contains(rank_)) kept_[version] = std::move(contents);
  pins_.insert(version);
  changed_ = true;
}

void VersionLog::commit(std::uint64_t version, Contents contents) {
  install(version, std::move(contents));
  if (is_lazy_ && has_room()) offered_ = head_;
}

void VersionLog::hand_over(int writer, std::uint64_t version, Contents contents) {
  ++epoch_;
  keepers_.insert(writer_ = writer);
  install(offered_ = epoch_start_ = version, std::move(contents));
  acknowledged_ = 0;
  released_ = false;
  demand_.clear();
  idle_demand_.clear();
  next_lapse_.reset();
  due_.clear();
  readers_.clear();
  following_ = unreported_ = 0;
  if (is_writer() && is_lazy_) {
    // What the others pin is unknown until they say, and they are told nothing until then.
    expect_readers({.reported = false});
    unreported_ = ranks_ - 1;
  }
  for (const auto& [from, report] : std::exchange(early_, {})) receive(from, report);
}

void VersionLog::unpin(std::uint64_t version) {
  if (pins_.erase(version) == 0) return;
  changed_ = true;
  // At once, or commits that come faster than outboxes would pile up.
  if (is_writer()) keep_only(wanted());
}

void VersionLog::leave() { changed_ = left_ = true; }

void VersionLog::set_uses(Uses uses) {
  changed_ |= uses != uses_;
  uses_ = std::move(uses);
}

void VersionLog::admit(int reader) {
  if (readers_.try_emplace(reader).second) ++following_;
}

void VersionLog::remove(int reader) {
  if (const auto removed = readers_.extract(reader)) count(removed.mapped(), -1);
  changed_ = true;
}

void VersionLog::start_over() {
  acknowledged_ = 0;
  changed_ = true;
}

bool VersionLog::brings_version(const Announcement& announcement) const noexcept {
  return announcement.epoch == epoch_ && !left_ && announcement.version > head_;
}

void VersionLog::receive(const Announcement& announcement, Contents contents) {
  if (announcement.epoch != epoch_) return;
  if (brings_version(announcement)) install(announcement.version, std::move(contents));
  if (announcement.wanted) {
    keep_only(*announcement.wanted);
    released_ = announcement.wanted->empty();
  }
  acknowledged_ = announcement.serial;
  changed_ = true;
}

void VersionLog::receive(int from, const Report& report) {
  if (report.epoch > epoch_) early_[from] = report;
  if (report.epoch != epoch_) return;
  Reader& reader = readers_.at(from);
  count(reader, -1);
  if (!std::exchange(reader.reported, true)) --unreported_;
  reader.last = report;
  reader.lapsed = false;
  if (!reader.awaited() || report.left) reader.in_flight.reset();
  count(reader, 1);
  due_.push_back(from);
  changed_ = true;
}

void VersionLog::count(const Reader& reader, int change) {
  if (!reader.last.left) following_ += change;
  if (reader.lapsed) return;
  auto& demand = reader.is_idle() ? idle_demand_ : demand_;
  const auto add = [&](std::uint64_t version) {
    if ((demand[version] += change) == 0) demand.erase(version);
  };
  std::ranges::for_each(reader.last.pins, add);
  std::ranges::for_each(reader.last.uses.served, add);
  if (reader.in_flight) add(*reader.in_flight);
}

std::vector<std::uint64_t> VersionLog::idle_versions() const {
  std::vector<std::uint64_t> versions;
  for (const auto& [version, readers] : idle_demand_) {
    if (version > 0 && version != head_ && kept_.contains(version)) versions.push_back(version);
  }
  return versions;
}

bool VersionLog::has_room() const { return idle_versions().size() < most_idle_versions; }

void VersionLog::let_holds_lapse(Time now) {
  for (auto& [rank, reader] : readers_) {
    if (!reader.in_flight || reader.lapsed || !reader.is_idle()) continue;
    if (now < reader.announced_at + grace) continue;
    count(reader, -1);
    reader.lapsed = true;
    count(reader, 1);
  }
}

std::vector<std::uint64_t> VersionLog::pinned_versions() const {
  std::vector<std::uint64_t> versions;
  for (const auto& [version, readers] : demand_) {
    if (version < offered_ && kept_.contains(version)) versions.push_back(version);
  }
  return versions;
}

std::pair<std::uint64_t, std::vector<int>> VersionLog::evict() {
  std::set<std::uint64_t> fetched;
  for (const auto& [rank, reader] : readers_)
    fetched.insert(reader.last.uses.fetching.begin(), reader.last.uses.fetching.end());
  const std::vector<std::uint64_t> pinned = pinned_versions();
  const auto unused = std::ranges::find_if_not(
      pinned, [&](std::uint64_t version) { return fetched.contains(version); });
  const std::uint64_t version = unused != pinned.end() ? *unused : pinned.back();
  kept_.erase(version);
  std::vector<int> pinners;
  for (const auto& [rank, reader] : readers_) {
    const bool wants_it =
        std::ranges::count(reader.last.pins, version) > 0 || reader.in_flight == version;
    if (wants_it && !reader.is_idle()) pinners.push_back(rank);
  }
  return {version, std::move(pinners)};
}

Wanted VersionLog::wanted() const {
  std::set<std::uint64_t> versions = pins_;
  versions.insert(uses_.served.begin(), uses_.served.end());
  for (const auto* demand : {&demand_, &idle_demand_}) {
    for (const auto& [version, readers] : *demand) {
      // One that this writer has made and let go is past saving.
      if (version <= epoch_start_ || kept_.contains(version)) versions.insert(version);
    }
  }
  if (following_ > 0) versions.insert({offered_, head_});
  return {unreported_ > 0 ? epoch_start_ + 1 : 0, {versions.begin(), versions.end()}};
}

VersionLog::Outbox VersionLog::take_outbox(Time now) {
  Outbox outbox;
  const bool is_due = next_lapse_ && now >= *next_lapse_;
  if (!(std::exchange(changed_, false) || is_due) || !is_lazy_) return outbox;
  if (!is_writer()) {
    outbox.report = {epoch_, acknowledged_, head_, left_, {pins_.begin(), pins_.end()}, uses_};
    return outbox;
  }
  if (!has_room()) let_holds_lapse(now);
  next_lapse_ = has_room() ? std::nullopt : std::optional(now + grace / 8);
  if (!next_lapse_ || following_ == 0) offered_ = head_;

  // An announcement is of the offered version, which is wanted already, so this holds after them.
  const Wanted still_wanted = wanted();
  due_.insert(due_.end(), keepers_.begin(), keepers_.end());
  if (std::exchange(announced_, offered_) != offered_) {
    due_.clear();
    for (const auto& [rank, reader] : readers_) due_.push_back(rank);
  }
  keep_only(still_wanted);
  for (const int rank : std::exchange(due_, {})) {
    if (readers_.contains(rank)) announce(rank, still_wanted, now, outbox);
  }
  return outbox;
}

void VersionLog::announce(int rank, const Wanted& wanted, Time now, Outbox& outbox) {
  Reader& reader = readers_[rank];
  const std::uint64_t has = reader.last.head;
  const bool behind = !reader.last.left && has < offered_;
  const bool uninformed = keepers_.contains(rank) && reader.told != wanted;
  if (reader.awaited() || (!behind && !uninformed)) return;
  count(reader, -1);
  // Even an announcement without a version holds up the next, so the reader's hold may lapse.
  if (!reader.last.left) reader.in_flight = behind ? offered_ : has;
  reader.announced_at = now;
  count(reader, 1);
  if (uninformed) reader.told = wanted;
  const std::uint64_t base = !behind || kept_.contains(has) ? has : 0;
  outbox.announcements.emplace_back(
      rank, Announcement{epoch_, ++reader.serial, base, behind ? offered_ : has, reader.told});
}

void VersionLog::keep_only(const Wanted& wanted) {
  for (auto entry = kept_.begin(); entry != kept_.end();) {
    const auto next = std::next(entry);
    const auto first_wanted = std::ranges::lower_bound(wanted.versions, entry->first);
    const bool stands_for_one = first_wanted != wanted.versions.end() &&
                                (next == kept_.end() || *first_wanted < next->first);
    if (!stands_for_one && entry->first >= wanted.below) kept_.erase(entry);
    entry = next;
  }
}

const Report* VersionLog::report_of(int reader) const {
  const auto found = readers_.find(reader);
  return found != readers_.end() ? &found->second.last : nullptr;
}

std::vector<std::pair<int, std::uint64_t>> VersionLog::old_pins() const {
  std::vector<std::pair<int, std::uint64_t>> pins;
  for (const auto& [rank, reader] : readers_) {
    for (const std::uint64_t version : reader.last.pins) {
      if (version < reader.last.head || reader.last.left) pins.emplace_back(rank, version);
    }
  }
  for (const std::uint64_t version : pins_) {
    if (version < head_) pins.emplace_back(rank_, version);
  }
  return pins;
}

bool VersionLog::finished() const noexcept {
  if (!left_ || changed_ || !pins_.empty()) return false;
  if (!is_writer()) return !keepers_.contains(rank_) || released_;
  return following_ == 0 && demand_.empty() &&
         std::ranges::all_of(readers_, [&](const auto& entry) {
           const auto& [rank, reader] = entry;
           return !keepers_.contains(rank) || (reader.told && reader.told->empty());
         });
}

}  // namespace repliq::detail
