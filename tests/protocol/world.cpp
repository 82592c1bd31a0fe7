#include "protocol/world.hpp"

#include <algorithm>
#include <set>

#include "protocol/require.hpp"

namespace repliq::test {
namespace {

template <class Version>
const World::Contents& contents_of(const detail::VersionLog::Contents& kept) {
  return static_cast<const Version*>(kept.get())->second;
}

}  // namespace

World::World(int ranks, std::size_t names) : truth_{Contents(names)} {
  const auto empty = std::make_shared<const Version>(0, truth_[0]);
  for (int rank = 0; rank < ranks; ++rank) ranks_.push_back({{rank, ranks, 0, empty}, empty});
}

void World::commit(std::uint32_t set, std::uint32_t erase) {
  Rank& rank = ranks_[writer_];
  Contents next = rank.head->second;
  for (std::size_t name = 0; name < next.size(); ++name) {
    if ((set >> name & 1) != 0) next[name] = {truth_.size(), writer_};
    if ((erase >> name & 1) != 0) next[name] = {};
  }
  const auto version = std::make_shared<const Version>(truth_.size(), next);
  truth_.push_back(next);
  rank.protocol.commit(version->first, version);
  move_head(rank, version);
}

void World::move_head(Rank& rank, Pin version) {
  const std::uint64_t old = rank.head->first;
  require(!version || version->first > old, "a version went backwards");
  rank.head = std::move(version);
  release(rank, old);
}

void World::release(Rank& rank, std::uint64_t version) {
  const auto pins = [&](const Pin& pin) { return pin && pin->first == version; };
  if (!pins(rank.head) && std::ranges::none_of(rank.snapshots, pins)) rank.protocol.unpin(version);
}

void World::pin(int rank) { ranks_[rank].snapshots.push_back(ranks_[rank].head); }

void World::note_lapses(const detail::VersionLog& writer) {
  for (int index = 0; index < ranks(); ++index) {
    Rank& rank = ranks_[index];
    const detail::Report* word = writer.report_of(index);
    if (word != nullptr && word->serial < rank.serial && now_ > rank.announced_at &&
        !word->uses.pins_head && word->pins.size() <= 1)
      rank.lapsed_through = truth_.size() - 1;
  }
}

void World::unpin(int rank, std::size_t which) {
  std::vector<Pin>& snapshots = ranks_[rank].snapshots;
  if (snapshots.empty()) return;
  std::swap(snapshots[which % snapshots.size()], snapshots.back());
  const std::uint64_t version = snapshots.back()->first;
  snapshots.pop_back();
  release(ranks_[rank], version);
}

void World::leave(int rank) {
  ranks_[rank].left = true;
  ranks_[rank].protocol.leave();
  move_head(ranks_[rank], nullptr);
}

bool World::can_serve(const Value& value, std::size_t name) const {
  const Rank& owner = ranks_[value.owner];
  // A new writer has its first version before it leaves the call that announces it.
  if (owner.pending_hand_over && value.version + 1 == truth_.size() && value.owner == writer_)
    return true;
  return !owner.gone && std::ranges::any_of(owner.protocol.kept(), [&](const auto& entry) {
    return contents_of<Version>(entry.second)[name] == value;
  });
}

void World::read_everything(int rank) const {
  std::vector<Pin> held = ranks_[rank].snapshots;
  if (ranks_[rank].head) held.push_back(ranks_[rank].head);
  for (const Pin& version : held) {
    require(version->second == truth_[version->first], "a version is torn");
    for (std::size_t name = 0; name < version->second.size(); ++name) {
      const Value& value = version->second[name];
      require(value.version == 0 || value.owner == rank || can_serve(value, name) ||
                  version->first <= ranks_[rank].lapsed_through,
              "pinned bytes were freed");
    }
  }
}

void World::send(int from, int to, Message message) {
  ++messages_;
  if (from == writer_) ++writers_messages_;
  ranks_[to].inbox[from].push_back(std::move(message));
}

void World::speak(int from) {
  Rank& rank = ranks_[from];
  if (rank.gone) return;
  if (from == rank.protocol.writer()) note_lapses(rank.protocol);
  rank.protocol.set_uses({.pins_head = std::ranges::count(rank.snapshots, rank.head) > 0});
  const detail::VersionLog::Outbox outbox = rank.protocol.take_outbox(now_);
  if (outbox.report) send(from, rank.protocol.writer(), *outbox.report);
  for (const auto& [to, announcement] : outbox.announcements) {
    require(std::ranges::none_of(ranks_[to].inbox[from],
                                 [epoch = announcement.epoch](const Message& other) {
                                   return other.index() == 0 &&
                                          std::get<0>(other).announcement.epoch == epoch;
                                 }),
            "two announcements are unacknowledged");
    ranks_[to].serial = announcement.serial;
    ranks_[to].announced_at = now_;
    Announced message{announcement, {}};
    if (announcement.version > announcement.base) {
      const Contents& base = announcement.base == 0
                                 ? truth_[0]
                                 : contents_of<Version>(rank.protocol.kept().at(announcement.base));
      const Contents& next = contents_of<Version>(rank.protocol.kept().at(announcement.version));
      for (std::size_t name = 0; name < next.size(); ++name) {
        if (next[name] != base[name]) message.changes[name] = next[name];
      }
    }
    send(from, to, std::move(message));
  }
  rank.gone = rank.protocol.finished();
}

bool World::hear(int to, int from) {
  Rank& rank = ranks_[to];
  const auto link = rank.inbox.find(from);
  if (link == rank.inbox.end() || link->second.empty()) return false;
  const Message message = std::move(link->second.front());
  link->second.pop_front();
  if (rank.gone) return true;
  if (const auto* report = std::get_if<detail::Report>(&message)) {
    rank.protocol.receive(from, *report);
    return true;
  }
  const auto& [announcement, changes] = std::get<Announced>(message);
  Pin version;
  if (rank.protocol.brings_version(announcement)) {
    Contents next = announcement.base == 0 ? truth_[0] : rank.head->second;
    for (const auto& [name, value] : changes) next[name] = value;
    version = std::make_shared<const Version>(announcement.version, next);
  }
  rank.protocol.receive(announcement, version);
  if (version) move_head(rank, version);
  return true;
}

void World::settle(std::optional<int> stalled) {
  for (int round = 0, quiet = 0; quiet < 2; ++round) {
    require(round < 100, "the ranks never stop talking");
    ++quiet;
    for (int rank = 0; rank < ranks(); ++rank) {
      if (rank == stalled) continue;
      for (const auto& [from, link] : ranks_[rank].inbox) {
        while (hear(rank, from)) quiet = 0;
      }
      const std::uint64_t before = messages_;
      speak(rank);
      if (messages_ > before) quiet = 0;
    }
  }
}

bool World::all_know_the_newest() const {
  return std::ranges::all_of(ranks_, [&](const Rank& rank) {
    return !rank.left && !rank.pending_hand_over && rank.head->first + 1 == truth_.size();
  });
}

void World::begin_hand_over(int writer, bool with_commit) {
  writer_ = writer;
  if (with_commit) {
    truth_.push_back(truth_.back());
    truth_.back()[0] = {truth_.size() - 1, writer};
  }
  for (Rank& rank : ranks_) rank.pending_hand_over = true;
  hand_over_version_ = truth_.size() - 1;
}

void World::end_hand_over(int index) {
  Rank& rank = ranks_[index];
  rank.pending_hand_over = false;
  const auto version =
      std::make_shared<const Version>(hand_over_version_, truth_[hand_over_version_]);
  rank.protocol.hand_over(writer_, version->first, version);
  if (version->first > rank.head->first) move_head(rank, version);
}

void World::require_rest() const {
  std::set<std::uint64_t> held;
  for (const Rank& rank : ranks_) {
    require(rank.left || rank.head->first + 1 == truth_.size(),
            "a rank never heard of the newest version");
    if (rank.head) held.insert(rank.head->first);
    for (const Pin& pin : rank.snapshots) held.insert(pin->first);
  }
  for (const Rank& rank : ranks_) {
    require(rank.protocol.kept().size() <= held.size(), "a version leaked");
    require(!held.empty() || rank.gone, "a store that all have left was never let go");
  }
}

}  // namespace repliq::test
