#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <repliq/error.hpp>

#include "core/wire.hpp"

// What the processes of a job that outlives lost ranks tell each other.
namespace repliq::detail {

/// Random, and new each time that a process starts or rejoins.
using ProcessId = std::uint64_t;

struct Member {
  ProcessId id = 0;
  /// Where to reach it.
  Message card{};

  friend bool operator==(const Member&, const Member&) = default;
};

/// A failure of a group that no lost rank may explain, such as a deadline. Its text may be empty.
struct Fault {
  ErrorCode code = ErrorCode::other;
  std::string text{};

  friend bool operator==(const Fault&, const Fault&) = default;
};

/// The members of a job for one *epoch*, in the order of their ranks.
struct View {
  /// Counts the job's views, from 1.
  std::uint64_t epoch = 0;
  std::vector<Member> members{};
  /// How many steps the job has committed before this epoch.
  std::uint64_t steps = 0;
  /// The first that a member met in the epoch before.
  Fault fault{};

  bool has(ProcessId id) const { return std::ranges::count(members, id, &Member::id) > 0; }
  /// Whether those that pass `test` are more than half, or are half and include rank 0. Any two
  /// such sets have a member in common.
  template <class Test>
  bool is_majority(Test test) const {
    const std::size_t twice = 2 * std::ranges::count_if(members, test, &Member::id);
    return twice > members.size() || (twice > 0 && twice == members.size() && test(members[0].id));
  }

  friend bool operator==(const View&, const View&) = default;
};

struct Ballot {
  std::uint64_t round = 0;
  ProcessId leader = 0;

  friend auto operator<=>(const Ballot&, const Ballot&) = default;
};

/// All that one process has to say. Each supersedes the last, so only the newest need be sent.
struct Standpoint {
  Member self{};
  /// Of epoch 0 while the process is an *applicant*, which waits to be let in.
  View view{};
  /// Whether it is an applicant that is not to be let in yet.
  bool is_preparing = false;
  /// The members that it cannot hear.
  std::vector<ProcessId> suspects{};
  /// Where its endpoint for the view's group listens, once its program has asked for that group.
  Message endpoint{};

  /// Whether it wants the next view. From then on `steps` stays as it is.
  bool has_stopped = false;
  std::uint64_t steps = 0;
  Fault fault{};
  Ballot promised{};
  Ballot accepted{};
  /// What it has accepted as the next view.
  View proposal{};

  friend bool operator==(const Standpoint&, const Standpoint&) = default;
};

}  // namespace repliq::detail
