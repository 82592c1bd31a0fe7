#pragma once

#include <cstdint>
#include <memory>

#include "group/fabric.hpp"
#include "group/group.hpp"
#include "model/local_state.hpp"
#include "replication/bases.hpp"

namespace repliq::detail {

class GroupService;
class ReplicationService;

/// Joins a process's local state to the group that its stores replicate over. The stores share it,
/// so that they can be read after their context has gone.
struct Replicator {
  Replicator(std::shared_ptr<LocalState> local_state, std::shared_ptr<Group> members);
  ~Replicator();

  /// For a lazy store. Throws if the endpoint cannot serve a second thread.
  void start_service(std::string_view store_name);
  /// Collective, as the group closes: waits until no message is on its way to any rank.
  void drain(Call& call) const;
  /// Ends the service, whether or not it was drained.
  void stop() const noexcept;

  const std::shared_ptr<LocalState> local;
  const std::shared_ptr<Group> group;
  const std::shared_ptr<Bases> bases;
  /// From the first lazy store on, in a group of several ranks. A follower always has one.
  std::shared_ptr<ReplicationService> service;
  /// Whether its one store follows a server. The group is then this process alone.
  bool follows = false;
  /// The same on every rank, and so the number of the newest store.
  std::uint64_t stores_made = 0;

 private:
  GroupService* group_service_ = nullptr;
};

}  // namespace repliq::detail
