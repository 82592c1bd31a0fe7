#pragma once

#include <memory>
#include <vector>

#include <repliq/report.hpp>

#include "replication/store_state.hpp"

namespace repliq::detail {

/// The stores that a process has made, which go with it from one group to the next.
class StoreRoster {
 public:
  void add(const std::shared_ptr<StoreState>& store);
  std::vector<std::shared_ptr<StoreState>> alive() const;

  /// Collective. Carries on each store that a rank which was in the job has. A newcomer's store
  /// becomes the job's of that name, and if the job has none, stays behind in its old group.
  /// What has been lost is added to `losses`, also if it throws.
  void rejoin(const std::shared_ptr<Replicator>& replicator, std::vector<StoreLoss>& losses) const;

 private:
  std::vector<std::weak_ptr<StoreState>> stores_;
};

}  // namespace repliq::detail
