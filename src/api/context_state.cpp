#include "api/context_state.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "core/abandon.hpp"
#include "net/open_endpoint.hpp"
#include "replication/service.hpp"

namespace repliq::detail {

using namespace std::chrono_literals;

namespace {

/// Null where there can be none.
std::shared_ptr<SharedArena> lone_arena() try {
  return SharedArena::create(1);
} catch (const Error&) {
  return nullptr;
}

/// Collective. `replicator` is null if the group's start has failed, on every rank alike.
void leave(Group& group, const Replicator* replicator,
           std::chrono::milliseconds patience) noexcept {
  group.close(patience, [&](Call& call) {
    if (replicator == nullptr) return;
    replicator->drain(call);
    call.fabric().devices.transport->close(call);
  });
  if (replicator != nullptr) replicator->stop();
  group.disconnect();
}

}  // namespace

void ContextState::regroup(std::optional<MPI_Comm> communicator, const Options& options) {
  group->refuse_if_forked("a regroup");
  group->refuse_if_started("a regroup");
  stop_attached();
  leave(*group, replicator.get(), group->timeout());
  join(communicator, options);
}

void ContextState::join(std::optional<MPI_Comm> communicator, const Options& options) {
  const auto next = std::make_shared<Group>(open_endpoint(communicator, options), telemetry_);
  try {
    next->run("the context's constructor", [&](Call& call) { start(call, options); });
  } catch (...) {
    leave(*next, nullptr, next->timeout());
    throw;
  }
  reductions = std::make_unique<Reductions>(*local, *next);
  replicator = std::make_shared<Replicator>(local, next);
  group = next;
}

void ContextState::start(Call& call, const Options& options) {
  Group& next = call.group();
  Settings settings;
  call.attempt([&] { settings = local ? local->settings : resolve(options); });
  Log& log = next.log();
  log = Log(call.rank(), settings.log_level, options.logger);
  next.set_interrupt(options.interrupt);
  // Ranks start their GPUs and NCCL at different speeds, which a short timeout should not punish.
  next.set_limits({std::max<std::chrono::milliseconds>(settings.timeout, 1min),
                   std::max<std::chrono::milliseconds>(settings.stall_warning, 30s)});
  call.agree();
  next.timeline().open(call, settings.trace);

  devices_ = choose_devices(call, log, settings.devices, devices_);
  log = log.about(devices_.backend->devices());
  const bool may_share = settings.shared_memory && devices_.backend->can_pin_pages();
  const bool has_gpus = !devices_.backend->is_host();
  // Replicas that lie outside an arena cannot move into one.
  SharedArena* const arena = local ? local->pools->arena() : nullptr;
  SharedMemory shared =
      exchange_arenas(call, log, may_share && (!local || arena != nullptr), has_gpus,
                      arena != nullptr ? arena->shared_from_this() : nullptr);
  call.attempt([&] {
    if (local) return;
    const bool needs_arena =
        (is_follower_ || (options.mappable_replicas && !has_gpus)) && may_share && !shared.own;
    auto pools = std::make_shared<Pools>(devices_.backend, needs_arena ? lone_arena() : shared.own,
                                         settings, log);
    local = std::make_shared<LocalState>(settings, std::move(pools), telemetry_);
  });
  call.agree();

  next.set_fabric(
      std::make_unique<Fabric>(call, std::move(shared), *local->pools, settings, devices_.gpus));
  next.set_limits({settings.timeout, settings.stall_warning});
  log.info(fmt::format("started on {} as one of {} ranks; transports: [{}]",
                       call.peers().host_name(call.rank()), call.ranks(),
                       fmt::join(call.fabric().devices.transport_names, ", ")));
}

void ContextState::attach(std::shared_ptr<ReplicationService> service) {
  const std::lock_guard lock(attached_mutex_);
  std::erase_if(attached_, [](const auto& each) { return each->has_stopped(); });
  attached_.push_back(std::move(service));
}

void ContextState::stop_attached() noexcept {
  const std::lock_guard lock(attached_mutex_);
  // A follower that serves stops that first.
  for (; !attached_.empty(); attached_.pop_back()) attached_.back()->stop();
}

void ContextState::close(bool in_haste) noexcept {
  // A forked child has none of the threads, and shares the connections with its parent.
  if (group->is_forked()) return abandon(weak_from_this().lock());
  if (!local->memory) return;
  stop_attached();
  // An exception on its way out should be seen soon, even if the other ranks are busy elsewhere.
  leave(*group, replicator.get(), in_haste ? std::chrono::seconds(5) : group->timeout());
  local->workspaces.reset();
  local->memory.reset();
}

}  // namespace repliq::detail
