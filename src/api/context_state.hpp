#pragma once

#include <exception>
#include <memory>
#include <optional>

#include <mpi.h>

#include "reduce/reductions.hpp"
#include "replication/replicator.hpp"

namespace repliq::detail {

/// Makes the parts of a Context in order, and closes them. Only the public classes see it, and each
/// part gets just the others that it needs.
struct ContextState : std::enable_shared_from_this<ContextState> {
  /// Collective. Without a communicator, the options and the launcher say who the ranks are. With
  /// `always_in_arena`, host replicas lie in an arena even on a rank that shares with none, so that
  /// they can be mapped privately.
  ContextState(std::optional<MPI_Comm> communicator, const Options& options,
               bool always_in_arena = false);

  /// Collective. Ends all communication, and leaves the replicas.
  void close() noexcept;
  /// Makes close wait as briefly as it does while an exception unwinds.
  void leave_in_haste() noexcept { exceptions_at_start_ = -1; }

  std::shared_ptr<LocalState> local;
  std::shared_ptr<Group> group;
  std::shared_ptr<Replicator> replicator;
  std::unique_ptr<Reductions> reductions;

 private:
  void start(Call& call, const Options& options, bool always_in_arena);

  std::shared_ptr<Telemetry> telemetry_ = std::make_shared<Telemetry>();
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace repliq::detail
