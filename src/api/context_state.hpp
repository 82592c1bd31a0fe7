#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <mpi.h>

#include "group/device_choice.hpp"
#include "reduce/reductions.hpp"
#include "replication/replicator.hpp"

namespace repliq::detail {

/// Makes the parts of a Context in order, and closes them. Only the public classes see it, and each
/// part gets just the others that it needs.
struct ContextState : std::enable_shared_from_this<ContextState> {
  /// Collective. Without a communicator, the options and the launcher say who the ranks are.
  /// A follower's host replicas lie in shared memory, though it has no other rank.
  ContextState(std::optional<MPI_Comm> communicator, const Options& options,
               bool is_follower = false)
      : token(options.token), is_follower_(is_follower) {
    join(communicator, options);
  }

  /// Leaves the group, as closing would, and makes one with the ranks that the arguments name. New
  /// ones make a context meanwhile. Memory and settings stay, and each store that is to go on must
  /// then join the new replicator. No other thread may use the context during it.
  void regroup(std::optional<MPI_Comm> communicator, const Options& options);
  /// Collective. Ends all communication, and leaves the replicas.
  void close(bool in_haste) noexcept;

  /// Makes a service whose peers are outside the group stop before the group closes.
  void attach(std::shared_ptr<ReplicationService> service);

  const std::optional<std::string> token;
  std::shared_ptr<LocalState> local;
  std::shared_ptr<Group> group;
  std::shared_ptr<Replicator> replicator;
  std::unique_ptr<Reductions> reductions;
  const int exceptions_at_start = std::uncaught_exceptions();

 private:
  void join(std::optional<MPI_Comm> communicator, const Options& options);
  void start(Call& call, const Options& options);
  void stop_attached() noexcept;

  const bool is_follower_;
  std::mutex attached_mutex_;
  std::vector<std::shared_ptr<ReplicationService>> attached_;
  DeviceChoice devices_;
  std::shared_ptr<Telemetry> telemetry_ = std::make_shared<Telemetry>();
};

}  // namespace repliq::detail
