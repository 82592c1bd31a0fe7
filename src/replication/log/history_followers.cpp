#include <algorithm>

#include "replication/log/history.hpp"

// The parts of a History that serve followers, and those of a follower's own.
namespace repliq::detail {

void History::open_to_followers(std::optional<std::size_t> pin_limit, std::function<void()> wake) {
  const Lock lock(mutex_);
  audience_.emplace(newest_, pin_limit);
  wake_publisher_ = std::move(wake);
  keep_for_followers();
  keep_bases_for_followers();
}

void History::keep_bases_for_followers() {
  const Lock lock(mutex_);
  if (newest_ && local_.settings.deltas != Deltas::off && !std::exchange(keeps_bases_, true))
    note_bases(*newest_->emptied());
}

std::set<int> History::shard_owners() const {
  const Lock lock(mutex_);
  return shard_owners_;
}

void History::close_to_followers() noexcept {
  const Lock lock(mutex_);
  audience_.reset();
  wake_publisher_ = nullptr;
  keep_for_followers();
}

void History::with_audience(FunctionRef<void(Audience&)> use) {
  const Lock lock(mutex_);
  if (!audience_) return;
  use(*audience_);
  keep_for_followers();
}

void History::keep_for_followers() {
  Uses uses = log_.uses();
  uses.served.clear();
  if (audience_) {
    for (const auto& [version, contents] : audience_->log().kept()) uses.served.push_back(version);
  }
  if (uses == log_.uses()) return;
  log_.set_uses(std::move(uses));
  notify();
}

void History::meet(std::uint64_t history) {
  const Lock lock(mutex_);
  following_.value().numbering.meet(history);
  following_.value().last_report.reset();
  log_.start_over();
  notify();
}

void History::note_fetching(std::vector<std::uint64_t> versions) {
  const Lock lock(mutex_);
  Uses uses = log_.uses();
  uses.fetching = std::move(versions);
  log_.set_uses(std::move(uses));
  notify();
}

std::optional<Report> History::report_to_server(Report report) {
  Following& following = following_.value();
  const auto needs_no_server = [&](std::uint64_t version) {
    if (!following.resident.contains(version)) return false;
    following.newest_resident = std::max(following.newest_resident, version);
    return true;
  };
  report.uses.pins_head &= !needs_no_server(report.head);
  std::erase_if(report.uses.served, needs_no_server);
  std::erase_if(report.pins, [&](std::uint64_t version) {
    return (version != report.head || report.left) && needs_no_server(version);
  });
  // A message has a limit, and the server has long evicted the versions before these.
  constexpr std::ptrdiff_t most_pins = 4096;
  for (auto* versions : {&report.pins, &report.uses.served, &report.uses.fetching})
    versions->erase(versions->begin(),
                    versions->end() - std::min(std::ssize(*versions), most_pins));
  report = following.numbering.to_server(std::move(report));
  return std::exchange(following.last_report, report) != report ? std::optional(report)
                                                                : std::nullopt;
}

std::pair<std::uint64_t, std::uint64_t> History::known_and_resident() const {
  const Lock lock(mutex_);
  return {to_server(log_.head()), to_server(following_.value().newest_resident)};
}

std::uint64_t History::to_server(std::uint64_t version) const {
  const Lock lock(mutex_);
  return following_.value().numbering.to_server(version);
}

}  // namespace repliq::detail
