#include "protocol/follower_world.hpp"

#include <algorithm>

#include "protocol/require.hpp"

namespace repliq::test {

using detail::VersionLog;

constexpr std::size_t names_in_store = 4;
constexpr int the_server = 1;

FollowerWorld::Pin FollowerWorld::empty_version() {
  return std::make_shared<Version>(Version{0, 0, Contents(names_in_store)});
}

FollowerWorld::Follower::Follower() : log(0, 2, the_server, nullptr), head(empty_version()) {}

FollowerWorld::FollowerWorld(int followers, std::size_t most_pinned)
    : most_pinned_(most_pinned), followers_(followers), truth_{Contents(names_in_store)} {
  restart_server();
}

const FollowerWorld::Version& FollowerWorld::kept(std::uint64_t version) const {
  return *static_cast<const Version*>(server_.value().kept().at(version).get());
}

void FollowerWorld::commit(std::uint32_t names) {
  Version next{head_->number + 1, truth_.size(), head_->contents};
  for (std::size_t name = 0; name < names_in_store; ++name) {
    if ((names >> name & 1) != 0) next.contents[name] = next.commit;
  }
  truth_.push_back(next.contents);
  head_ = std::make_shared<Version>(next);
  server_.value().commit(next.number, head_);
  server_.value().unpin(next.number - 1);
}

void FollowerWorld::pin(int follower) {
  followers_[follower].snapshots.push_back(followers_[follower].head);
}

void FollowerWorld::release(Follower& follower, std::uint64_t version) {
  const auto pins = [&](const Pin& pin) { return pin->number == version; };
  if (!pins(follower.head) && std::ranges::none_of(follower.snapshots, pins))
    follower.log.unpin(version);
}

void FollowerWorld::unpin(int index, std::size_t which) {
  Follower& follower = followers_[index];
  if (follower.snapshots.empty()) return;
  const auto snapshot = follower.snapshots.begin() + which % follower.snapshots.size();
  const std::uint64_t version = (*snapshot)->number;
  follower.snapshots.erase(snapshot);
  release(follower, version);
}

void FollowerWorld::connect(int index) {
  Follower& follower = followers_[index];
  if (follower.link) return;
  links_[follower.link.emplace(++last_link_)] = index;
  follower.numbering.meet(history_);
  follower.log.start_over();
}

void FollowerWorld::disconnect(int index) {
  Follower& follower = followers_[index];
  if (!follower.link) return;
  links_.erase(*follower.link);
  dead_links_.push_back(*follower.link);
  follower.link.reset();
  follower.inbox.clear();
  follower.outbox.clear();
  follower.promised.clear();
}

void FollowerWorld::end_leases() {
  for (const int link : std::exchange(dead_links_, {})) server_.value().remove(link);
}

void FollowerWorld::restart_follower(int follower) {
  disconnect(follower);
  followers_[follower] = {};
}

void FollowerWorld::restart_server() {
  for (int follower = 0; follower < followers(); ++follower) disconnect(follower);
  dead_links_.clear();
  ++history_;
  last_link_ = the_server;
  head_ = empty_version();
  server_.emplace(the_server, 0, the_server, head_);
}

void FollowerWorld::server_speaks() {
  VersionLog& log = server_.value();
  for (const auto& [link, announcement] : log.take_outbox(now_).announcements) {
    ++servers_messages_;
    const Version& next = kept(announcement.version);
    Announced message{announcement, next.commit, {}};
    for (std::size_t name = 0; name < names_in_store; ++name) {
      if (announcement.base == 0 || next.contents[name] != kept(announcement.base).contents[name])
        message.changes[name] = next.contents[name];
    }
    if (!links_.contains(link)) continue;
    std::deque<Announced>& inbox = followers_[links_[link]].inbox;
    require(inbox.empty(), "two announcements are unacknowledged");
    inbox.push_back(std::move(message));
  }
  for (; log.pinned_versions().size() > most_pinned_; ++evictions_) {
    const auto [version, links] = log.evict();
    for (const int link : links) {
      if (links_.contains(link)) followers_[links_[link]].promised.erase(version);
    }
  }
}

void FollowerWorld::follower_speaks(int index) {
  Follower& follower = followers_[index];
  const bool pins_head = std::ranges::count(follower.snapshots, follower.head) > 0;
  follower.log.set_uses(
      {.pins_head = pins_head, .fetching = std::vector(pins_head ? 1 : 0, follower.head->number)});
  const std::optional<detail::Report> report = follower.log.take_outbox(now_).report;
  if (!report || !follower.link) return;
  ++followers_messages_;
  follower.outbox.push_back(follower.numbering.to_server(*report));
}

bool FollowerWorld::server_hears(int index) {
  Follower& follower = followers_[index];
  if (follower.outbox.empty()) return false;
  const detail::Report report = follower.outbox.front();
  follower.outbox.pop_front();
  VersionLog& log = server_.value();
  log.admit(follower.link.value());
  log.receive(follower.link.value(), report);
  follower.promised.clear();
  for (const std::uint64_t version : report.pins) {
    if (log.kept().contains(version) && (version != report.head || report.uses.pins_head))
      follower.promised.insert(version);
  }
  return true;
}

bool FollowerWorld::follower_hears(int index) {
  Follower& follower = followers_[index];
  if (follower.inbox.empty()) return false;
  const Announced message = follower.inbox.front();
  follower.inbox.pop_front();
  const std::uint64_t old = follower.head->number;
  const detail::Announcement announcement =
      follower.numbering.from_server(message.announcement, old);
  require(announcement.version > old, "a version went backwards");
  require(announcement.base == 0 || announcement.base == old,
          "a change is not from the follower's version");
  Version next{announcement.version, message.commit, follower.head->contents};
  for (const auto& [name, value] : message.changes) next.contents[name] = value;
  follower.head = std::make_shared<Version>(next);
  follower.log.receive(announcement, follower.head);
  release(follower, old);
  return true;
}

void FollowerWorld::settle() {
  end_leases();
  for (int round = 0, quiet = 0; quiet < 2; ++round, ++quiet) {
    require(round < 100, "they never stop talking");
    server_speaks();
    for (int follower = 0; follower < followers(); ++follower) {
      connect(follower);
      while (follower_hears(follower)) quiet = -1;
      follower_speaks(follower);
      while (server_hears(follower)) quiet = -1;
    }
  }
}

void FollowerWorld::require_promises() const {
  const VersionLog& log = server_.value();
  for (const Follower& follower : followers_) {
    std::vector<Pin> held = follower.snapshots;
    held.push_back(follower.head);
    for (const Pin& version : held) {
      require(version->contents == truth_[version->commit], "a version is torn");
      const std::uint64_t servers =
          follower.link ? follower.numbering.to_server(version->number) : 0;
      if (servers > 0 && log.kept().contains(servers))
        require(kept(servers).commit == version->commit, "two versions were taken for one");
    }
    for (const std::uint64_t version : follower.promised)
      require(log.kept().contains(version), "a pinned version was freed without an eviction");
  }
}

void FollowerWorld::require_rest() const {
  const VersionLog& log = server_.value();
  std::set<std::uint64_t> needed{head_->number};
  for (const Follower& follower : followers_) {
    require(head_->number == 0 || follower.head->commit == head_->commit,
            "a follower never heard of the newest version");
    for (const Pin& pin : follower.snapshots)
      needed.insert(follower.numbering.to_server(pin->number));
  }
  for (const auto& [version, contents] : log.kept())
    require(needed.contains(version), "a version leaked");
  require(log.kept().size() <= most_pinned_ + 1, "followers pin more than the limit");
}

}  // namespace repliq::test
