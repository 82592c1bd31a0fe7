#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "net/membership/view.hpp"

namespace repliq::detail {

/// One process's side of the agreement on a job's members, and on how many steps it has committed.
/// It does no I/O and has no clock. Its owner sends `own()` to each of `correspondents()` whenever
/// `revision()` has risen, in order, and tells it what comes back.
///
/// Each view is chosen by one instance of Paxos among the members of the view before. So there is
/// only one view for each epoch, whoever is wrongly taken for lost.
///
/// A step is committed once any member has counted it. A member that has stopped counts no more,
/// and the next view has the highest count of those that go on. So if rank 0 has counted step 7 and
/// rank 1 was still waiting for it, rank 1 learns from the view that it must apply step 7 too.
class Agreement {
 public:
  enum class Standing { applicant, member, voted_out, without_majority };

  /// An applicant that is preparing, unless `known` has it.
  Agreement(Member self, View known);

  Standing standing() const noexcept { return standing_; }
  const Standpoint& own() const noexcept { return own_; }
  const View& view() const noexcept { return own_.view; }
  std::uint64_t revision() const noexcept { return revision_; }
  std::vector<Member> correspondents() const;
  /// The views that this process has entered or been left out of since the last call.
  std::vector<View> take_views() { return std::exchange(new_views_, {}); }

  void hear(Standpoint other);
  /// Whether a peer has been silent for too long. That may end.
  void set_silent(ProcessId peer, bool is_silent);
  /// Nothing more will come from it.
  void note_closed(ProcessId peer);
  /// Time has passed: much more than a message should take.
  void tick();

  /// For an applicant: the next view may have it.
  void get_ready();
  /// Asks for the next view.
  void stop(Fault fault = {});
  /// Counts a step that all members have reached, unless this one has stopped.
  bool count_step();
  void set_endpoint(Message endpoint);

  /// By rank, and empty for a member that has not given one in this epoch.
  std::vector<Message> endpoints() const;
  bool has_ready_applicants() const { return !ready_applicants().empty(); }
  /// Those that this member can hear, ready or not.
  std::vector<Member> applicants() const;
  /// For an applicant: the members that it can hear, once it has heard who they are.
  std::optional<std::vector<ProcessId>> members_in_reach() const;
  /// Null unless that member has been heard in this epoch.
  const Standpoint* standpoint_of(ProcessId member) const;

 private:
  struct Peer {
    std::optional<Standpoint> last;
    bool is_silent = false;
    bool is_closed = false;
  };

  bool is_out() const noexcept { return standing_ > Standing::member; }
  bool suspects(ProcessId peer) const;
  bool is_closed(ProcessId peer) const;
  std::vector<Member> ready_applicants() const;
  void enter(View next);

  /// Draws the consequences of whatever has changed.
  void advance();
  /// Takes part in the others' ballots, and in its own. Returns the view, once it is chosen.
  std::optional<View> vote();
  /// The members that can go on together, if they are a majority and have all stopped.
  std::optional<View> plan() const;
  void open_ballot();

  Standing standing_ = Standing::applicant;
  Standpoint own_;
  /// As it was when `revision_` last rose.
  Standpoint published_;
  std::uint64_t revision_ = 0;
  /// For an applicant: the newest view that it has heard of.
  View known_;
  std::map<ProcessId, Peer> peers_;
  std::vector<View> new_views_;
  /// Since it stopped or last opened a ballot, and how many it has opened in this epoch.
  std::size_t idle_ticks_ = 0;
  std::size_t ballots_ = 0;
};

}  // namespace repliq::detail
