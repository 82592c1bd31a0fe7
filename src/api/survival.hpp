#pragma once

#include <list>
#include <memory>

#include "core/launch.hpp"
#include "group/quarantine.hpp"
#include "net/membership/membership.hpp"
#include "replication/store_roster.hpp"

namespace repliq::detail {

/// What a context with Options::survive keeps from one group to the next.
struct Survival {
  Launch launch;
  Options options;
  /// Null in a job of one process, and in a newcomer until it first regroups.
  std::shared_ptr<Membership> membership{};
  /// That of a newcomer which has asked the members, until it regroups.
  std::shared_ptr<Membership> application{};
  StoreRoster stores{};
  /// Those of past groups that are not over, and last the present group's.
  std::list<Quarantine> quarantines{};

  std::uint64_t steps = 0;
  bool is_newcomer = false;
  bool has_applicants = false;
  /// What the next regroup that returns is to report.
  std::vector<StoreLoss> losses{};
};

}  // namespace repliq::detail
