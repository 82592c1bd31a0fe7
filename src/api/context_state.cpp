#include "api/context_state.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "core/abandon.hpp"
#include "group/device_choice.hpp"
#include "net/open_endpoint.hpp"

namespace repliq::detail {

using namespace std::chrono_literals;

namespace {

/// Null where there can be none.
std::shared_ptr<SharedArena> lone_arena() try {
  return SharedArena::create(1);
} catch (const Error&) {
  return nullptr;
}

}  // namespace

ContextState::ContextState(std::optional<MPI_Comm> communicator, const Options& options,
                           bool always_in_arena) {
  group = std::make_shared<Group>(open_endpoint(communicator, options), telemetry_);
  try {
    group->run("the context's constructor",
               [&](Call& call) { start(call, options, always_in_arena); });
  } catch (...) {
    close();
    throw;
  }
}

void ContextState::start(Call& call, const Options& options, bool always_in_arena) {
  Settings settings;
  call.attempt([&] { settings = resolve(options); });
  Log& log = group->log();
  log = Log(call.rank(), settings.log_level, options.logger);
  group->set_interrupt(options.interrupt);
  // Ranks start their GPUs and NCCL at different speeds, which a short timeout should not punish.
  group->set_limits({std::max<std::chrono::milliseconds>(settings.timeout, 1min),
                     std::max<std::chrono::milliseconds>(settings.stall_warning, 30s)});
  call.agree();
  group->timeline().open(call, settings.trace);

  const DeviceChoice choice = choose_devices(call, log, settings.devices);
  log = log.about(choice.backend->devices());
  const bool may_share = settings.shared_memory && choice.backend->is_host();
  SharedMemory shared = exchange_arenas(call, log, may_share);
  call.attempt([&] {
    const bool needs_arena = always_in_arena && may_share && !shared.own;
    auto pools = std::make_shared<Pools>(choice.backend, needs_arena ? lone_arena() : shared.own,
                                         settings, log);
    local = std::make_shared<LocalState>(settings, std::move(pools), telemetry_, call.rank());
  });
  call.agree();

  group->set_fabric(
      std::make_unique<Fabric>(call, std::move(shared), *local->pools, settings, choice.gpus));
  replicator = std::make_shared<Replicator>(local, group);
  reductions = std::make_unique<Reductions>(*local, *group);
  group->set_limits({settings.timeout, settings.stall_warning});
  log.info(fmt::format("started on {} as one of {} ranks; transports: [{}]",
                       call.peers().host_name(call.rank()), call.ranks(),
                       fmt::join(call.fabric().transport_names, ", ")));
}

void ContextState::close() noexcept {
  // A forked child has none of the threads, and shares the connections with its parent.
  if (group->is_forked()) return abandon(weak_from_this().lock());
  // An exception on its way out should be seen soon, even if the other ranks are busy elsewhere.
  const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
  group->close(unwinding ? std::chrono::seconds(5) : group->timeout(), [&](Call& call) {
    if (!replicator) return;  // The start has failed, on every rank alike.
    replicator->drain(call);
    call.fabric().transport->close(call);
  });
  if (replicator) replicator->stop();
  group->disconnect();
  if (!local) return;
  local->workspaces.reset();
  local->memory.reset();
}

}  // namespace repliq::detail
