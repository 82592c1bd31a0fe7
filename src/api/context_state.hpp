#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <mpi.h>

#include "api/survival.hpp"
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
               bool is_follower = false);

  /// As Context has them.
  Regrouping regroup();
  void commit_step();
  void abort_step();
  std::vector<Message> ask_members(const Message& question);
  void fail_alone(std::string_view cause);
  /// Null without Options::survive.
  const Survival* survival() const noexcept { return survival_ ? &*survival_ : nullptr; }
  /// Null unless this process is in a job with others, or has been.
  Membership* membership() const;
  void add_store(const std::shared_ptr<StoreState>& store);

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
  /// Makes a group on that endpoint the context's. Memory and settings stay from any before.
  void join(std::unique_ptr<Endpoint> endpoint, const Options& options);
  /// Collective. `stores` is null if the group's start has failed, on every rank alike.
  void leave(Group& ending, const std::shared_ptr<Replicator>& stores, Farewell farewell,
             std::chrono::milliseconds patience) noexcept;
  void start_surviving(std::optional<MPI_Comm> communicator, const Launch& launch,
                       const Options& options);
  /// One attempt at a regroup. Returns the ranks of the newcomers.
  std::vector<int> enter_next_group();
  void close_together(Survival& own, bool in_haste) noexcept;
  void start(Call& call, const Options& options);
  void stop_attached() noexcept;

  const bool is_follower_;
  std::mutex attached_mutex_;
  std::vector<std::shared_ptr<ReplicationService>> attached_;
  DeviceChoice devices_;
  std::optional<Survival> survival_;
  std::shared_ptr<Telemetry> telemetry_ = std::make_shared<Telemetry>();
};

}  // namespace repliq::detail
