#include "replication/log/audience.hpp"

#include <algorithm>
#include <utility>

#include "core/units.hpp"
#include "replication/log/pinned_bytes.hpp"

namespace repliq::detail {
namespace {

/// Unless they are given a limit, followers may pin four times the store's size, and this much.
constexpr std::size_t pinned_stores = 4;
constexpr std::size_t least_pin_limit = 64 * mib;

}  // namespace

std::size_t bytes_of_arrays(const Version& version) {
  std::size_t bytes = 0;
  for (const Revision* array : version.arrays.set_after(0)) bytes += array->bytes;
  return bytes;
}

Audience::Audience(const VersionRef& head, std::optional<std::size_t> pin_limit)
    : head_(head->emptied()), pin_limit_(pin_limit), log_(server_peer, 0, server_peer, head_) {
  if (head->number() > 0) commit(head);
}

void Audience::commit(const VersionRef& version) {
  log_.commit(version->number(), version);
  log_.unpin(std::exchange(head_, version)->number());
  may_be_over_limit_ = true;
}

void Audience::hear(int follower, Report report) {
  report.epoch = 0;
  log_.admit(follower);
  log_.receive(follower, report);
}

std::size_t Audience::pinned_bytes() const {
  PinnedBytes pinned(*head_);
  for (const std::uint64_t version : log_.pinned_versions())
    pinned.add(*as_version(log_.kept().at(version)));
  return pinned.total();
}

std::vector<Audience::Eviction> Audience::enforce_limit() {
  std::vector<Eviction> evictions;
  const std::vector<std::uint64_t> pins = log_.pinned_versions();
  const bool has_new_pin = !std::ranges::includes(std::exchange(checked_pins_, pins), pins);
  if (!std::exchange(may_be_over_limit_, false) && !has_new_pin) return evictions;
  std::size_t bytes = pinned_bytes();
  if (bytes <= pin_limit_.value_or(least_pin_limit)) return evictions;
  const std::size_t limit =
      pin_limit_.value_or(std::max(least_pin_limit, pinned_stores * bytes_of_arrays(*head_)));
  for (; bytes > limit; bytes = pinned_bytes()) {
    auto [version, followers] = log_.evict();
    evictions.push_back({version, std::move(followers), limit});
  }
  return evictions;
}

std::vector<Audience::News> Audience::take_news(VersionLog::Time now) {
  std::vector<News> news;
  for (const auto& [follower, announcement] : log_.take_outbox(now).announcements) {
    news.push_back({follower, announcement,
                    announcement.base > 0 ? as_version(log_.kept().at(announcement.base)) : nullptr,
                    as_version(log_.kept().at(announcement.version))});
  }
  return news;
}

}  // namespace repliq::detail
