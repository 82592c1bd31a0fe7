#include "net/membership/agreement.hpp"

#include <tuple>
#include <utility>

namespace repliq::detail {
namespace {

using Standpoints = std::vector<const Standpoint*>;

bool accuses(const Standpoint* one, const Standpoint* other) {
  return std::ranges::count(one->suspects, other->self.id) > 0;
}

/// Drops members until all that are left hear each other. First goes the one that is at odds with
/// the most others; among those, the one that more cannot hear; and then the highest rank.
void drop_conflicts(Standpoints& members) {
  for (;;) {
    std::tuple<int, int, std::size_t> worst{};
    for (std::size_t at = 0; at < members.size(); ++at) {
      int conflicts = 0;
      int accusers = 0;
      for (const Standpoint* other : members) {
        conflicts += accuses(other, members[at]) || accuses(members[at], other) ? 1 : 0;
        accusers += accuses(other, members[at]) ? 1 : 0;
      }
      worst = std::max(worst, {conflicts, accusers, at});
    }
    if (std::get<0>(worst) == 0) return;
    members.erase(members.begin() + static_cast<std::ptrdiff_t>(std::get<2>(worst)));
  }
}

}  // namespace

Agreement::Agreement(Member self, View known) : own_{.self = std::move(self)} {
  if (known.has(own_.self.id)) {
    enter(std::move(known));
  } else {
    known_ = std::move(known);
    own_.is_preparing = true;
  }
  advance();
}

bool Agreement::suspects(ProcessId peer) const {
  const auto found = peers_.find(peer);
  return found != peers_.end() && (found->second.is_silent || found->second.is_closed);
}

bool Agreement::is_closed(ProcessId peer) const {
  const auto found = peers_.find(peer);
  return found != peers_.end() && found->second.is_closed;
}

const Standpoint* Agreement::standpoint_of(ProcessId member) const {
  if (member == own_.self.id) return &own_;
  const auto found = peers_.find(member);
  if (found == peers_.end()) return nullptr;
  const std::optional<Standpoint>& last = found->second.last;
  return last && last->view.epoch == view().epoch ? &*last : nullptr;
}

std::vector<Member> Agreement::applicants() const {
  std::vector<Member> waiting;
  for (const auto& [id, peer] : peers_) {
    if (peer.last && peer.last->view.epoch == 0 && !suspects(id) && !view().has(id))
      waiting.push_back(peer.last->self);
  }
  return waiting;
}

std::vector<Member> Agreement::ready_applicants() const {
  std::vector<Member> ready = applicants();
  std::erase_if(ready,
                [&](const Member& each) { return peers_.at(each.id).last.value().is_preparing; });
  return ready;
}

std::optional<std::vector<ProcessId>> Agreement::members_in_reach() const {
  if (known_.epoch == 0) return std::nullopt;
  std::vector<ProcessId> members;
  for (const Member& member : known_.members) {
    if (!suspects(member.id)) members.push_back(member.id);
  }
  return members;
}

std::vector<Member> Agreement::correspondents() const {
  if (is_out()) return {};
  const View& current = standing_ == Standing::member ? view() : known_;
  std::vector<Member> all = applicants();
  std::erase_if(all, [&](const Member& each) { return current.has(each.id); });
  for (const Member& member : current.members) {
    if (member.id != own_.self.id && !is_closed(member.id)) all.push_back(member);
  }
  return all;
}

std::vector<Message> Agreement::endpoints() const {
  std::vector<Message> all;
  for (const Member& member : view().members) {
    const Standpoint* said = standpoint_of(member.id);
    all.push_back(said != nullptr ? said->endpoint : Message());
  }
  return all;
}

void Agreement::hear(Standpoint other) {
  if (is_out()) return;
  const bool is_newer = other.view.epoch > view().epoch;
  if (is_newer && (standing_ == Standing::member || other.view.has(own_.self.id))) {
    enter(other.view);
  } else if (is_newer && other.view.epoch > known_.epoch) {
    known_ = other.view;
  }
  const ProcessId id = other.self.id;
  if (other.view.epoch == 0 || view().has(id) || known_.has(id)) peers_[id].last = std::move(other);
  advance();
}

void Agreement::set_silent(ProcessId peer, bool is_silent) {
  if (std::exchange(peers_[peer].is_silent, is_silent) != is_silent) advance();
}

void Agreement::note_closed(ProcessId peer) {
  peers_[peer].is_closed = true;
  advance();
}

void Agreement::get_ready() {
  own_.is_preparing = false;
  advance();
}

void Agreement::stop(Fault fault) {
  if (standing_ != Standing::member || own_.has_stopped) return;
  own_.has_stopped = true;
  own_.fault = std::move(fault);
  advance();
}

bool Agreement::count_step() {
  if (standing_ != Standing::member || own_.has_stopped) return false;
  published_.steps = ++own_.steps;  // Nobody needs to hear of it before this member stops.
  return true;
}

void Agreement::set_endpoint(Message endpoint) {
  own_.endpoint = std::move(endpoint);
  advance();
}

void Agreement::enter(View next) {
  new_views_.push_back(next);
  standing_ = next.has(own_.self.id) ? Standing::member : Standing::voted_out;
  std::erase_if(peers_, [&](const auto& entry) {
    return !next.has(entry.first) && (view().has(entry.first) || entry.second.is_closed);
  });
  const std::uint64_t steps = next.steps;
  own_ = {.self = own_.self, .view = std::move(next), .steps = steps};
  known_ = {};
  idle_ticks_ = ballots_ = 0;
}

void Agreement::tick() {
  if (standing_ != Standing::member || !own_.has_stopped) return;
  // Members take turns, ever more slowly, so that one has the time to finish its ballot.
  const auto rank = static_cast<std::size_t>(
      std::ranges::find(view().members, own_.self.id, &Member::id) - view().members.begin());
  const bool is_leading = own_.promised.leader == own_.self.id;
  if (++idle_ticks_ > (rank + 1) * (ballots_ + 1) && !is_leading && plan()) open_ballot();
  advance();
}

void Agreement::open_ballot() {
  own_.promised = {own_.promised.round + 1, own_.self.id};
  ++ballots_;
  idle_ticks_ = 0;
}

void Agreement::advance() {
  while (standing_ == Standing::member) {
    own_.suspects.clear();
    for (const Member& member : view().members) {
      const Standpoint* said = standpoint_of(member.id);
      if (suspects(member.id)) own_.suspects.push_back(member.id);
      own_.has_stopped |= suspects(member.id) || (said != nullptr && said->has_stopped);
    }
    std::optional<View> chosen = own_.has_stopped ? vote() : std::nullopt;
    if (!chosen) break;
    enter(std::move(*chosen));
  }
  const auto may_speak = [&](ProcessId id) { return !is_closed(id); };
  if ((standing_ == Standing::member && !view().is_majority(may_speak)) ||
      (standing_ == Standing::applicant &&
       std::ranges::none_of(known_.members, may_speak, &Member::id)))
    standing_ = Standing::without_majority;
  if (own_ == published_) return;
  published_ = own_;
  ++revision_;
}

std::optional<View> Agreement::vote() {
  Standpoints heard;
  for (const Member& member : view().members) {
    if (const Standpoint* said = standpoint_of(member.id)) heard.push_back(said);
  }
  const auto majority_has = [&](Ballot Standpoint::*field, const Ballot& ballot) {
    return view().is_majority([&](ProcessId id) {
      const Standpoint* said = standpoint_of(id);
      return said != nullptr && said->*field == ballot;
    });
  };

  for (const Standpoint* said : heard) own_.promised = std::max(own_.promised, said->promised);
  const std::optional<View> planned = plan();
  if (planned && planned->members[0].id == own_.self.id && ballots_ == 0) open_ballot();

  const Standpoint& latest = **std::ranges::max_element(heard, {}, &Standpoint::accepted);
  if (own_.accepted != own_.promised) {
    const bool has_mandate =
        own_.promised.leader == own_.self.id && majority_has(&Standpoint::promised, own_.promised);
    // What was accepted before may have been chosen, and so a leader must keep to it.
    const View* proposal = latest.accepted.round > 0 ? &latest.proposal
                           : planned                 ? &*planned
                                                     : nullptr;
    if (proposal != nullptr && (has_mandate || latest.accepted == own_.promised)) {
      own_.proposal = View(*proposal);
      own_.accepted = own_.promised;
    }
  }
  for (const Standpoint* said : heard) {
    if (said->accepted.round > 0 && majority_has(&Standpoint::accepted, said->accepted))
      return said->proposal;
  }
  return std::nullopt;
}

std::optional<View> Agreement::plan() const {
  Standpoints staying;
  for (const Member& member : view().members) {
    if (suspects(member.id)) continue;
    const Standpoint* said = standpoint_of(member.id);
    if (said == nullptr || !said->has_stopped) return std::nullopt;
    staying.push_back(said);
  }
  drop_conflicts(staying);

  View next{.epoch = view().epoch + 1};
  for (const Standpoint* said : staying) {
    next.members.push_back(said->self);
    next.steps = std::max(next.steps, said->steps);
    if (next.fault.text.empty()) next.fault = said->fault;
  }
  if (!view().is_majority([&](ProcessId id) { return next.has(id); })) return std::nullopt;
  // With no more newcomers than that, those who stay are a majority without them.
  for (Member& applicant : ready_applicants()) {
    if (next.members.size() < 2 * staying.size()) next.members.push_back(std::move(applicant));
  }
  return next;
}

}  // namespace repliq::detail
