#include "replication/log/version_log.hpp"

#include <algorithm>
#include <numeric>

namespace repliq::detail {

VersionLog::VersionLog(int rank, int ranks, int writer, Contents empty, bool is_lazy)
    : rank_(rank), ranks_(ranks), writer_(writer), is_lazy_(is_lazy), keepers_{writer} {
  if (!is_writer() || !is_lazy) return;
  kept_[0] = std::move(empty);
  readers_.assign(ranks, {.last = {.pins = {0}}});
  for (int other = 0; other < ranks; ++other) {
    if (other != rank) count(readers_[other], 1);
  }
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
}

void VersionLog::hand_over(int writer, std::uint64_t version, Contents contents) {
  ++epoch_;
  keepers_.insert(writer_ = writer);
  install(epoch_start_ = version, std::move(contents));
  acknowledged_ = 0;
  released_ = false;
  demand_.clear();
  due_.clear();
  // What the others pin is unknown until they say, and they are told nothing until then.
  readers_.assign(is_writer() ? ranks_ : 0, {.reported = false});
  following_ = unreported_ = is_writer() ? ranks_ - 1 : 0;
  for (const auto& [from, report] : std::exchange(early_, {})) receive(from, report);
}

void VersionLog::unpin(std::uint64_t version) { changed_ |= pins_.erase(version) > 0; }

void VersionLog::leave() { changed_ = left_ = true; }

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
  if (!reader.awaited() || report.left) reader.in_flight.reset();
  count(reader, 1);
  due_.push_back(from);
  changed_ = true;
}

void VersionLog::count(const Reader& reader, int change) {
  const auto add = [&](std::uint64_t version) {
    if ((demand_[version] += change) == 0) demand_.erase(version);
  };
  std::ranges::for_each(reader.last.pins, add);
  if (reader.in_flight) add(*reader.in_flight);
  if (!reader.last.left) following_ += change;
}

Wanted VersionLog::wanted() const {
  std::set<std::uint64_t> versions = pins_;
  for (const auto& [version, readers] : demand_) versions.insert(version);
  if (following_ > 0) versions.insert(head_);
  return {unreported_ > 0 ? epoch_start_ + 1 : 0, {versions.begin(), versions.end()}};
}

VersionLog::Outbox VersionLog::take_outbox() {
  Outbox outbox;
  if (!std::exchange(changed_, false) || !is_lazy_) return outbox;
  if (!is_writer()) {
    outbox.report = {epoch_, acknowledged_, head_, left_, {pins_.begin(), pins_.end()}};
    return outbox;
  }
  // An announcement is of the head, which is wanted already, so this holds after them too.
  const Wanted now = wanted();
  due_.insert(due_.end(), keepers_.begin(), keepers_.end());
  if (std::exchange(announced_, head_) != head_) {
    due_.resize(ranks_);
    std::iota(due_.begin(), due_.end(), 0);
  }
  for (const int rank : std::exchange(due_, {})) {
    if (rank != rank_) announce(rank, now, outbox);
  }
  keep_only(now);
  return outbox;
}

void VersionLog::announce(int rank, const Wanted& wanted, Outbox& outbox) {
  Reader& reader = readers_[rank];
  const bool behind = !reader.last.left && reader.last.head < head_;
  const bool uninformed = keepers_.contains(rank) && reader.told != wanted;
  if (reader.awaited() || (!behind && !uninformed)) return;
  if (behind) ++demand_[reader.in_flight.emplace(head_)];
  if (uninformed) reader.told = wanted;
  outbox.announcements.emplace_back(rank,
                                    Announcement{epoch_, ++reader.serial, reader.last.head,
                                                 behind ? head_ : reader.last.head, reader.told});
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

std::vector<std::pair<int, std::uint64_t>> VersionLog::old_pins() const {
  std::vector<std::pair<int, std::uint64_t>> pins;
  for (int rank = 0; rank < std::ssize(readers_); ++rank) {
    const Report& report = readers_[rank].last;
    for (const std::uint64_t version : report.pins) {
      if (version < report.head || report.left) pins.emplace_back(rank, version);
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
  return following_ == 0 && demand_.empty() && std::ranges::all_of(keepers_, [&](int rank) {
           return rank == rank_ || (readers_[rank].told && readers_[rank].told->empty());
         });
}

}  // namespace repliq::detail
