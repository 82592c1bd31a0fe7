#include "store/runtime.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "comm/launchers.hpp"
#include "comm/mpi_transport.hpp"
#include "comm/nccl_transport.hpp"
#include "core/abandon.hpp"
#include "store/device_choice.hpp"
#include "store/lazy/courier.hpp"
#include "store/working/reductions.hpp"

namespace repliq::detail {

using namespace std::chrono_literals;

namespace {

/// Null where there can be none.
std::shared_ptr<SharedArena> lone_arena() try {
  return SharedArena::create(1);
} catch (const Error&) {
  return nullptr;
}

MPI_Comm communicator_for(std::optional<MPI_Comm> given, const Options& options) {
  if (given && options.alone.value_or(false)) reject("give a communicator or `alone`, not both");
  return given.value_or(!given && wants_to_be_alone(options) ? MPI_COMM_SELF : MPI_COMM_WORLD);
}

void refuse_to_be_alone_by_accident() {
  const std::optional<LaunchOfSeveral> launch = find_launch_of_several();
  if (!launch) return;
  reject(
      "this process was started as one of several ({}), but MPI makes it a job of one rank. {}; or "
      "ask for one rank on purpose, with the option `alone` or REPLIQ_ALONE=1",
      launch->evidence, launch->remedy);
}

}  // namespace

Runtime::Runtime(std::optional<MPI_Comm> communicator, const Options& options, bool always_in_arena)
    : job(communicator_for(communicator, options)) {
  try {
    job.run("the context's constructor", [&](Call& call) {
      if (!communicator && call.ranks() == 1 && !wants_to_be_alone(options))
        call.attempt([] { refuse_to_be_alone_by_accident(); });
      start(call, options, always_in_arena);
    });
  } catch (...) {
    close();
    throw;
  }
}

Runtime::~Runtime() = default;

bool Runtime::deltas_pay(bool across_nodes) const noexcept {
  // About the rate at which one core finds a delta, or applies one.
  constexpr double as_fast_as_deltas = 3e9;
  if (settings.deltas != Deltas::automatic) return settings.deltas == Deltas::always;
  return across_nodes && traffic.link_rate < as_fast_as_deltas;
}

void Runtime::start(Call& call, const Options& options, bool always_in_arena) {
  call.attempt([&] { settings = resolve(options); });
  job.set_interrupt(options.interrupt);
  job.log() = Log(rank(), settings.log_level, options.logger);
  // Ranks start their GPUs and NCCL at different speeds, which a short timeout should not punish.
  job.set_limits(std::max<std::chrono::milliseconds>(settings.timeout, 1min),
                 std::max<std::chrono::milliseconds>(settings.stall_warning, 30s));
  call.agree();
  job.timeline().open(call, settings.trace);

  const DeviceChoice choice = choose_devices(call, job.log(), settings.devices);
  job.log() = job.log().about(choice.backend->devices());
  const bool may_share = settings.shared_memory && choice.backend->is_host();
  shared = exchange_arenas(call, job.log(), may_share);
  topology = Topology(job.channel().node_of(), shared.group_of);
  call.attempt([&] {
    const bool needs_arena = always_in_arena && may_share && !shared.own;
    pools = std::make_shared<Pools>(choice.backend, needs_arena ? lone_arena() : shared.own,
                                    settings, job.log());
    pools->reclaimers().add(bases);
    memory.reset(new MemoryManager(pools, settings));
    workspaces.reset(new Workspaces(pools, settings.workspace_debug));
  });
  call.agree();
  choose_transport(call, choice.gpus);
  reductions = std::make_unique<Reductions>(*this);
  job.set_limits(settings.timeout, settings.stall_warning);
  job.log().info(fmt::format("started on {} as one of {} ranks; transports: [{}]",
                             job.channel().host_name(rank()), call.ranks(),
                             fmt::join(transport_names, ", ")));
}

void Runtime::choose_transport(Call& call, const std::vector<std::string>& own_gpus) {
  MessageWriter writer;
  writer.put(settings.chunk_bytes).put(settings.bucket_bytes).put(settings.nccl);
  writer.put(static_cast<int>(backend().devices().size()));
  for (const std::string& uuid : own_gpus) writer.put_text(uuid);

  // Both ends must cut the payload alike, so the smallest sizes hold for all.
  std::vector<std::vector<std::string>> gpus;
  std::string obstacle;
  for (const Message& profile : call.all_gather(writer.take())) {
    MessageReader reader(profile);
    settings.chunk_bytes = std::min(settings.chunk_bytes, reader.get<std::size_t>());
    settings.bucket_bytes = std::min(settings.bucket_bytes, reader.get<std::size_t>());
    settings.nccl &= reader.get<bool>();
    devices_of_ranks.push_back(reader.get<int>());
    if (reader.done()) obstacle = fmt::format("rank {} has no GPU", gpus.size());
    for (gpus.emplace_back(); !reader.done();) gpus.back().emplace_back(reader.get_text());
  }
  const auto any_rank = [&](auto test) { return std::any_of(gpus.begin(), gpus.end(), test); };
  const bool job_has_gpus = any_rank([](const auto& list) { return !list.empty(); });

  if (job_has_gpus && settings.nccl) {
    if (obstacle.empty()) {
      NcclOutcome nccl = make_nccl_transport(call, {gpus, *pools, traffic, settings.bucket_bytes});
      transport = std::move(nccl.transport);
      obstacle = std::move(nccl.obstacle);
    }
    if (!obstacle.empty() && rank() == 0) {
      job.log().warn("staging GPU transfers through the host, as NCCL cannot serve: " + obstacle);
    }
  }
  const bool needs_peer_copies = any_rank([&](const auto& list) {
    return list.size() > (transport ? std::set(list.begin(), list.end()).size() : 1);
  });
  if (!transport) {
    transport = make_mpi_transport(
        {rank(), topology, *pools, backend(), traffic, settings.chunk_bytes, job_has_gpus});
  }

  if (transport->prefers_long_extents()) longest_extent_ = settings.bucket_bytes;
  transport_names = transport->names();
  if (topology.any_shared()) transport_names.emplace_back("shared memory");
  if (needs_peer_copies) transport_names.emplace_back("peer copy");
}

void Runtime::close() noexcept {
  // A forked child has none of the threads, and shares the connections with its parent.
  if (job.is_forked()) return abandon(weak_from_this().lock());
  // An exception on its way out should be seen soon, even if the other ranks are busy elsewhere.
  const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
  job.close(unwinding ? std::chrono::seconds(5) : job.timeout(), [&](Call& call) {
    const bool all_have_couriers = call.agree(courier ? 0 : 1) == 0;
    if (all_have_couriers) courier->drain(call);
    if (transport) transport->close(call);
  });
  if (courier) courier->stop();
  transport.reset();
  workspaces.reset();
  memory.reset();
}

}  // namespace repliq::detail
