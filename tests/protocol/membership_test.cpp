// Drives the agreement on members and steps through faults, any of which may fall between any two
// messages.

#include <deque>
#include <map>
#include <random>
#include <set>

#include <gtest/gtest.h>

#include "net/membership/agreement.hpp"
#include "net/membership/heartbeat.hpp"
#include "protocol/require.hpp"

namespace repliq::test {
namespace {

using detail::Agreement;
using detail::Member;
using detail::ProcessId;
using detail::View;
using Standing = Agreement::Standing;

/// A job whose programs step, and regroup, as Context does it.
class Job {
 public:
  Job(unsigned seed, int ranks) : random_(seed) {
    View first{.epoch = 1};
    for (int rank = 0; rank < ranks; ++rank) first.members.push_back({new_id()});
    for (const Member& member : first.members) start(member.id, first);
  }

  /// One event. Unless it is `calm`, that may be a fault.
  void step(bool calm) {
    if (!calm && below(60) == 0) return disturb();
    const auto picked = std::next(processes_.begin(), below(processes_.size()));
    Process& process = picked->second;
    if (process.is_dead || process.is_frozen) return;
    const std::size_t choice = below(40);
    choice == 0 ? tick(process) : choice < 8 ? run_program(process) : receive(process);
    send(process);
  }

  void heal() {
    cut_.clear();
    for (auto& [id, process] : processes_) process.is_frozen = false;
  }
  void kill(std::size_t rank) { end(processes_.at(newest().members.at(rank).id)); }
  void freeze(std::size_t rank) { processes_.at(newest().members.at(rank).id).is_frozen = true; }
  /// From then on the first does not hear the second.
  void deafen(std::size_t rank, std::size_t to) {
    cut_.emplace(newest().members.at(to).id, newest().members.at(rank).id);
  }
  const View& newest() const { return views_.rbegin()->second; }
  std::uint64_t most_steps() const { return most_steps_; }

  /// Runs calmly until the members have made more steps, or all have given up. Says which.
  bool settle() {
    const std::uint64_t goal = most_steps_ + 3;
    for (int events = 0; events < 400'000; ++events) {
      step(true);
      const auto is_done = [&](const auto& entry) {
        const Process& process = entry.second;
        return process.is_dead || process.is_frozen ||
               process.agreement.standing() == Standing::applicant || !newest().has(entry.first) ||
               process.applied >= goal;
      };
      if (!std::ranges::all_of(processes_, is_done)) continue;
      const auto goes_on = [&](const auto& entry) {
        return !entry.second.is_dead && entry.second.applied >= goal;
      };
      if (std::ranges::any_of(processes_, goes_on)) return true;
      if (!std::ranges::any_of(processes_, [](const auto& entry) {
            return !entry.second.is_dead && entry.second.agreement.standing() == Standing::member;
          }))
        return false;
    }
    // Members that still hear most others cannot know this, and give up at their deadline.
    if (!has_linked_majority()) return false;
    throw std::logic_error("the members neither go on nor give up");
  }

 private:
  struct Process {
    Agreement agreement;
    bool is_dead = false;
    bool is_frozen = false;
    /// For each peer with an open link, the revision that it was last sent.
    std::map<ProcessId, std::uint64_t> sent{};
    std::set<ProcessId> closed{};
    /// The epoch of its program's group, which is 0 while it regroups.
    std::uint64_t group = 0;
    bool is_newcomer = true;
    bool is_preparing = agreement.standing() == Standing::applicant;
    bool is_committing = false;
    std::uint64_t applied = 0;

    ProcessId id() const { return agreement.own().self.id; }
  };
  /// From one process to another. An empty message closes the link.
  using Link = std::pair<ProcessId, ProcessId>;

  std::size_t below(std::size_t count) { return random_() % count; }
  ProcessId new_id() { return random_(); }

  /// Whether the newest view has a majority of live members with open links between them all.
  bool has_linked_majority() const {
    const std::vector<Member>& members = newest().members;
    for (unsigned subset = 1; subset < 1U << members.size(); ++subset) {
      std::set<ProcessId> chosen;
      for (std::size_t rank = 0; rank < members.size(); ++rank) {
        if ((subset >> rank & 1U) != 0) chosen.insert(members[rank].id);
      }
      const auto is_chosen = [&](ProcessId id) { return chosen.contains(id); };
      // A dead process has closed its link to itself too.
      const auto is_linked = [&](ProcessId id) {
        return std::ranges::none_of(processes_.at(id).closed, is_chosen);
      };
      if (newest().is_majority(is_chosen) && std::ranges::all_of(chosen, is_linked)) return true;
    }
    return false;
  }

  void start(ProcessId id, const View& known) {
    send(processes_.emplace(id, Process{Agreement({id}, known)}).first->second);
  }
  void close(Process& process, ProcessId peer) {
    if (process.closed.insert(peer).second) links_[{process.id(), peer}].emplace_back();
    process.sent.erase(peer);
  }
  void end(Process& process) {
    process.is_dead = true;
    for (const auto& [peer, other] : processes_) close(process, peer);
  }

  void disturb() {
    const auto any = [&] { return std::next(processes_.begin(), below(processes_.size())); };
    Process& process = any()->second;
    const ProcessId other = any()->first;
    switch (below(10)) {
      case 0:
        // What it had sent last may be lost with it.
        for (auto& [link, queue] : links_) {
          if (!process.is_dead && link.first == process.id() &&
              !process.closed.contains(link.second))
            queue.resize(below(queue.size() + 1));
        }
        return end(process);
      case 1:
        process.is_frozen = true;
        return;
      case 2:
        cut_.emplace(process.id(), other);
        return;
      case 3:
        return partition();
      case 4:
      case 5:
        if (processes_.size() < 12) start(new_id(), {.members = newest().members});
        return;
      case 6:
        if (process.is_dead || process.is_frozen) return;
        process.agreement.stop();
        return send(process);
      default:
        return heal();
    }
  }

  void partition() {
    std::map<ProcessId, bool> side;
    for (const auto& [id, process] : processes_) side[id] = below(2) == 0;
    for (const auto& [from, here] : side) {
      for (const auto& [to, there] : side) {
        if (here != there) cut_.emplace(from, to);
      }
    }
  }

  void send(Process& process) {
    for (const View& view : process.agreement.take_views()) {
      require(views_.try_emplace(view.epoch, view).first->second == view, "an epoch has two views");
      require(!process.is_preparing, "an applicant is let in before it is ready");
      const auto stays = [&](ProcessId id) { return view.has(id); };
      require(view.epoch == 1 || views_.at(view.epoch - 1).is_majority(stays),
              "a minority goes on");
    }
    std::set<ProcessId> wanted;
    for (const Member& peer : process.agreement.correspondents()) {
      if (process.closed.contains(peer.id)) continue;
      wanted.insert(peer.id);
      process.sent.try_emplace(peer.id);
    }
    for (auto [peer, revision] : std::map(process.sent)) {
      if (std::exchange(process.sent[peer], process.agreement.revision()) !=
          process.agreement.revision())
        links_[{process.id(), peer}].push_back(
            detail::write_heartbeat({.standpoint = process.agreement.own()}));
      if (!wanted.contains(peer)) {
        close(process, peer);
        process.agreement.note_closed(peer);
      }
      if (processes_.contains(peer) && processes_.at(peer).is_dead)
        close(processes_.at(peer), process.id());
    }
    if (process.agreement.standing() > Standing::member) end(process);
  }

  void receive(Process& process) {
    const ProcessId from = std::next(processes_.begin(), below(processes_.size()))->first;
    std::deque<std::string>& queue = links_[{from, process.id()}];
    if (queue.empty() || cut_.contains({from, process.id()})) return;
    const std::string message = std::move(queue.front());
    queue.pop_front();
    if (message.empty()) {
      close(process, from);
      process.agreement.note_closed(from);
    } else if (!process.closed.contains(from)) {
      process.sent.try_emplace(from);
      process.agreement.hear(detail::read_heartbeat(message, {from}).standpoint.value());
    }
  }

  void tick(Process& process) {
    for (const auto& [peer, revision] : std::map(process.sent)) {
      process.agreement.set_silent(
          peer, cut_.contains({peer, process.id()}) || processes_.at(peer).is_frozen);
    }
    process.agreement.tick();
  }

  void apply(Process& process) {
    process.is_committing = false;
    most_steps_ = std::max(most_steps_, ++process.applied);
  }

  void run_program(Process& process) {
    Agreement& agreement = process.agreement;
    if (agreement.standing() == Standing::applicant && below(8) == 0) {
      process.is_preparing = false;
      agreement.get_ready();
    }
    if (agreement.standing() != Standing::member) return;
    const View& view = agreement.view();
    if (process.group == 0) return regroup(process);
    if (process.group != view.epoch) {
      if (process.is_committing && agreement.own().steps > process.applied) apply(process);
      process.is_committing = false;
      process.group = 0;
      return;
    }
    std::set<ProcessId>& arrived = barriers_[{view.epoch, process.applied}];
    arrived.insert(process.id());
    process.is_committing = true;
    if (arrived.size() < view.members.size() || !agreement.count_step()) return;
    apply(process);
    if (view.members[0].id == process.id() && agreement.has_ready_applicants()) agreement.stop();
  }

  void regroup(Process& process) {
    Agreement& agreement = process.agreement;
    agreement.set_endpoint("here");
    if (std::ranges::count(agreement.endpoints(), "") > 0) return;
    if (std::exchange(process.is_newcomer, false)) process.applied = agreement.view().steps;
    require(process.applied == agreement.view().steps, "survivors differ on a step");
    process.group = agreement.view().epoch;
  }

  std::mt19937_64 random_;
  std::map<ProcessId, Process> processes_;
  std::map<Link, std::deque<std::string>> links_;
  std::set<Link> cut_;
  /// By epoch and step, those that have reached the step's commit.
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::set<ProcessId>> barriers_;
  std::map<std::uint64_t, View> views_;
  std::uint64_t most_steps_ = 0;
};

TEST(Membership, NoFaultGivesTwoGroupsOrHalfAStepOrADeadlock) {
  unsigned went_on = 0;
  for (unsigned seed = 0; seed < schedules(); ++seed) {
    SCOPED_TRACE(seed);
    Job job(seed, 2 + static_cast<int>(seed % 5));
    ASSERT_NO_THROW({
      for (int events = 0; events < 3000; ++events) job.step(false);
      job.heal();
      went_on += job.settle() && job.newest().epoch > 2 ? 1 : 0;
    });
  }
  EXPECT_GT(went_on, schedules() / 10);
}

/// The ranks, of the first view, that go on after `fault`.
std::vector<std::size_t> survivors(unsigned seed, int ranks,
                                   const std::function<void(Job&)>& fault) {
  Job job(seed, ranks);
  const View first = job.newest();
  for (unsigned events = 0; events < seed * 7; ++events) job.step(true);
  fault(job);
  for (int events = 0; events < 3000; ++events) job.step(true);
  std::vector<std::size_t> staying;
  const bool goes_on = job.settle();
  for (std::size_t rank = 0; goes_on && rank < first.members.size(); ++rank) {
    if (job.newest().has(first.members[rank].id)) staying.push_back(rank);
  }
  return staying;
}

TEST(Membership, AMajorityGoesOnAndSoDoesTheHalfWithRankZero) {
  using Ranks = std::vector<std::size_t>;
  const auto killing = [](Ranks ranks) {
    return [ranks = std::move(ranks)](Job& job) {
      for (const std::size_t rank : ranks) job.kill(rank);
    };
  };
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    EXPECT_EQ(survivors(seed, 3, killing({0})), Ranks({1, 2}));
    EXPECT_EQ(survivors(seed, 5, killing({0, 3})), Ranks({1, 2, 4}));
    EXPECT_EQ(survivors(seed, 4, killing({1, 3})), Ranks({0, 2}));
    EXPECT_EQ(survivors(seed, 4, killing({0, 3})), Ranks());
    EXPECT_EQ(survivors(seed, 2, killing({1})), Ranks({0}));
    EXPECT_EQ(survivors(seed, 2, killing({0})), Ranks());
    EXPECT_EQ(survivors(seed, 3, [](Job& job) { job.freeze(0); }), Ranks({1, 2}));
    EXPECT_EQ(survivors(seed, 4, [](Job& job) { job.deafen(2, 1); }), Ranks({0, 2, 3}));
    const auto deafen_first = [](Job& job) {
      for (std::size_t rank = 1; rank < 4; ++rank) job.deafen(0, rank);
    };
    EXPECT_EQ(survivors(seed, 4, deafen_first), Ranks({1, 2, 3}));
  }
}

}  // namespace
}  // namespace repliq::test
