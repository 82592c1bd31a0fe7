#include "api/context_state.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "core/abandon.hpp"
#include "group/nccl_transport.hpp"
#include "net/launchers.hpp"
#include "net/open_endpoint.hpp"
#include "replication/service.hpp"

namespace repliq::detail {

using namespace std::chrono_literals;

namespace {

/// Null where there can be none.
std::shared_ptr<SharedArena> lone_arena(std::size_t node_ranks) try {
  return SharedArena::create(node_ranks);
} catch (const Error&) {
  return nullptr;
}

}  // namespace

ContextState::ContextState(std::optional<MPI_Comm> communicator, const Options& options,
                           bool is_follower)
    : token(options.token), is_follower_(is_follower) {
  // A variable must not make a context on a communicator, or a follower's, one that survives.
  const bool may_survive = !is_follower && (!communicator || options.survive.value_or(false));
  const Launch launch = may_survive ? resolve_launch(options) : Launch{};
  if (launch.survives) {
    start_surviving(communicator, launch, options);
  } else {
    join(open_endpoint(communicator, options), options);
  }
}

void ContextState::leave(Group& ending, const std::shared_ptr<Replicator>& stores,
                         Farewell farewell, std::chrono::milliseconds patience) noexcept {
  ending.close(farewell, patience, [&](Call& call) {
    if (!stores) return;
    stores->drain(call);
    call.fabric().devices.transport->close(call);
  });
  if (stores) stores->stop();
  ending.disconnect();
  if (!survival_ || survival_->quarantines.empty()) return;
  try {
    survival_->quarantines.back().begin(ending.take_abandoned(), stores);
  } catch (const std::exception& error) {
    ending.log().error(error.what());
  }
}

void ContextState::join(std::unique_ptr<Endpoint> endpoint, const Options& options) {
  const auto next = std::make_shared<Group>(std::move(endpoint), telemetry_);
  try {
    next->run("the context's constructor", [&](Call& call) { start(call, options); });
  } catch (...) {
    leave(*next, nullptr, Farewell::regroup, next->timeout());
    throw;
  }
  reductions = std::make_unique<Reductions>(*local, *next);
  replicator = std::make_shared<Replicator>(local, next);
  group = next;
  if (const Tenure* tenure = next->endpoint().tenure()) survival_.value().steps = tenure->steps;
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

  const int node_ranks = static_cast<int>(number_in("LOCAL_WORLD_SIZE"));
  if (survival_ && survival_->is_newcomer && !local)
    settings.devices.seat = {static_cast<int>(number_in("LOCAL_RANK")), node_ranks};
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
        (is_follower_ || survival_ || (options.mappable_replicas && !has_gpus)) && may_share &&
        !shared.own;
    // With `survive`, other ranks may come to this node later.
    auto pools = std::make_shared<Pools>(
        devices_.backend,
        needs_arena ? lone_arena(survival_ ? std::max(node_ranks, 8) : 1) : shared.own, settings,
        log);
    local = std::make_shared<LocalState>(settings, std::move(pools), telemetry_);
  });
  call.agree();
  if (survival_) survival_->quarantines.emplace_back(call, local->pools, shared);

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
  survival_ ? close_together(*survival_, in_haste)
            : leave(*group, replicator, Farewell::close, in_haste ? 5s : group->timeout());
  if (survival_) wait_for_nccl_teardown();
  local->workspaces.reset();
  local->memory.reset();
}

}  // namespace repliq::detail
