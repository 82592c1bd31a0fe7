#include <algorithm>
#include <cstdlib>
#include <list>
#include <map>
#include <span>
#include <utility>

#include <nccl.h>
#include <unistd.h>

#include "sim/fabric.hpp"
#include "sim/machine.hpp"

using sim::Machine;

// NOLINTNEXTLINE(readability-identifier-naming): nccl.h gives the name.
struct ncclComm {
  enum class State { joining, ready, finalizing, finalized, gone };

  std::string path;
  std::shared_ptr<sim::Fabric> fabric;
  int rank;
  int ranks;
  int gpu;
  State state = State::joining;
  ncclResult_t error = ncclSuccess;
  /// Work that has been asked for, but that reaches its stream only after some polling.
  std::vector<std::function<void()>> unlaunched{};
  int polls_until_launch = 0;
  bool in_open_group = false;
  std::uint64_t collectives = 0;
  /// Of any kind. They run in order.
  std::uint64_t kernels_asked = 0;
  std::uint64_t kernels_done = 0;
};

namespace {

using State = ncclComm::State;

/// Never shrinks, so that a use after destruction can be reported.
std::list<ncclComm>& communicators() {
  static auto* const all = new std::list<ncclComm>;
  return *all;
}

thread_local int group_depth = 0;
thread_local std::vector<ncclComm*> group;

ncclResult_t nccl_call(const char* function, const std::function<ncclResult_t(Machine&)>& body) {
  Machine& machine = Machine::get();
  const std::lock_guard lock(machine.mutex);
  if (const std::optional<int> code = machine.intercept(function)) {
    return static_cast<ncclResult_t>(*code);
  }
  try {
    return body(machine);
  } catch (const sim::Status& status) {
    return static_cast<ncclResult_t>(status.code);
  }
}

void require(bool condition, const std::string& violation) {
  if (!condition) Machine::get().refuse(ncclInvalidUsage, violation);
}

/// Puts a communicator in the thread's group. One thread may drive several only in a group.
void enlist(ncclComm& comm) {
  const auto sibling = [&](const ncclComm& other) {
    return &other != &comm && other.path == comm.path && other.state != State::gone;
  };
  require(group_depth > 0 || std::none_of(communicators().begin(), communicators().end(), sibling),
          "several GPUs of a communicator were driven outside a group");
  if (group_depth > 0 && !std::exchange(comm.in_open_group, true)) group.push_back(&comm);
}

void require_idle(const ncclComm& comm) {
  require(comm.state == State::ready && comm.error == ncclSuccess &&
              (comm.unlaunched.empty() || comm.in_open_group),
          "a communicator was used while busy, failed or gone");
}

std::size_t place_of(int gpu) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const char* id = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  return std::hash<std::string>()((id != nullptr ? id : host.data()) + (" " + std::to_string(gpu)));
}

void try_to_join(ncclComm& comm) {
  std::set<std::size_t> places;
  for (int rank = 0; rank < comm.ranks; ++rank) places.insert(comm.fabric->ranks[rank].place);
  if (places.contains(0)) return;
  unlink(comm.path.c_str());
  comm.state = State::ready;
  if (std::ssize(places) < comm.ranks) comm.error = ncclInvalidUsage;  // Two ranks on one GPU.
}

/// The first all-reduce makes connections of its own, and so needs every rank before it launches.
bool may_launch(const ncclComm& comm) {
  const auto ranks = std::span(comm.fabric->ranks).first(comm.ranks);
  const auto has_asked = [](const sim::Fabric::Rank& rank) { return rank.asked_to_reduce.load(); };
  return !has_asked(ranks[comm.rank]) || std::ranges::all_of(ranks, has_asked);
}

std::byte* claim(Machine& machine, ncclComm& comm, sim::Stream& stream, const void* buffer,
                 std::size_t bytes, sim::Use use) {
  require(machine.memory.mapping_at(buffer).gpu == comm.gpu, "NCCL was given another GPU's memory");
  return machine.memory.claim(stream, buffer, bytes, use, "an NCCL kernel");
}

template <class Kernel>
void launch(Machine& machine, ncclComm& comm, sim::Stream& stream, Kernel kernel) {
  const std::optional<int> fault = machine.intercept("NCCL kernel");
  machine.scheduler.enqueue(stream,
                            [&comm, kernel, number = comm.kernels_asked++, fault]() mutable {
                              if (comm.state == State::gone) return true;
                              if (fault) comm.error = static_cast<ncclResult_t>(*fault);
                              if (fault || comm.kernels_done < number || !kernel.step())
                                return false;
                              ++comm.kernels_done;
                              return true;
                            });
}

/// Checks a call, and has `start` run once the communicator has been polled a few times.
ncclResult_t ask(Machine& machine, ncclComm& comm, std::size_t count, ncclDataType_t type,
                 int other, cudaStream_t handle, const std::function<void(sim::Stream&)>& start) {
  require_idle(comm);
  require(type == ncclUint8, "only bytes are simulated");
  require(count > 0, "an empty call is dropped, and may leave other ranks waiting");
  require(other >= 0 && other < comm.ranks, "a bad NCCL root or peer");
  sim::Stream& stream = machine.scheduler.stream(handle);
  require(stream.gpu == comm.gpu, "NCCL was given another GPU's stream");
  enlist(comm);
  if (comm.unlaunched.empty()) ++machine.launches_in_progress;
  comm.polls_until_launch = static_cast<int>(machine.random() % 4);
  comm.unlaunched.emplace_back([start, &stream] { start(stream); });
  return group_depth > 0 ? ncclSuccess : ncclInProgress;
}

ncclResult_t transfer(const char* function, bool sends, const void* buffer, std::size_t count,
                      ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t handle) {
  return nccl_call(function, [&](Machine& machine) {
    return ask(machine, *comm, count, type, peer, handle, [=, &machine](sim::Stream& stream) {
      std::byte* bytes =
          claim(machine, *comm, stream, buffer, count, sends ? sim::Use::read : sim::Use::write);
      launch(machine, *comm, stream,
             sim::TransferKernel(comm->fabric, sends ? comm->rank : peer, sends ? peer : comm->rank,
                                 sends, bytes, count));
    });
  });
}

void retire(Machine& machine, ncclComm& comm) {
  require(comm.state != State::gone, "a communicator was destroyed twice");
  machine.bind_current_gpu();
  if (!comm.unlaunched.empty()) --machine.launches_in_progress;
  unlink(comm.path.c_str());
  comm.state = State::gone;
  comm.unlaunched.clear();
  comm.fabric = nullptr;
  machine.intercept("NCCL teardown");
  machine.drain_for_a_free();
  --machine.communicators;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  Machine& machine = Machine::get();
  const std::lock_guard lock(machine.mutex);
  *version = machine.intercept("ncclGetVersion").value_or(NCCL_VERSION_CODE);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "simulated NCCL error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, [&](Machine&) {
    *id = {};
    sim::Fabric::create().copy(id->internal, sizeof id->internal - 1);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return nccl_call(__func__, [&](Machine& machine) {
    require(config != nullptr && config->blocking == 0,
            "a blocking communicator cannot be aborted");
    require(rank >= 0 && rank < ranks && ranks <= sim::Fabric::most_ranks, "a bad NCCL rank");
    const std::shared_ptr<sim::Fabric> fabric = sim::Fabric::open(id.internal);
    if (!fabric) return ncclRemoteError;
    const int gpu = machine.bind_current_gpu();
    *result = &communicators().emplace_back(ncclComm{id.internal, fabric, rank, ranks, gpu});
    ++machine.communicators;
    enlist(**result);
    require(fabric->ranks[rank].place.exchange(place_of(machine.visible_gpus[gpu])) == 0,
            "an NCCL rank joined twice");
    return ncclInProgress;
  });
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return nccl_call(__func__, [](Machine&) {
    require(group_depth > 0, "ncclGroupEnd without ncclGroupStart");
    if (--group_depth > 0) return ncclSuccess;
    for (ncclComm* comm : std::exchange(group, {})) comm->in_open_group = false;
    return ncclInProgress;
  });
}

ncclResult_t ncclBroadcast(const void* source, void* target, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t handle) {
  return nccl_call(__func__, [&](Machine& machine) {
    return ask(machine, *comm, count, type, root, handle, [=, &machine](sim::Stream& stream) {
      std::byte* from = comm->rank == root
                            ? claim(machine, *comm, stream, source, count, sim::Use::read)
                            : nullptr;
      std::byte* to = from != nullptr && source == target
                          ? from
                          : claim(machine, *comm, stream, target, count, sim::Use::write);
      launch(machine, *comm, stream,
             sim::CollectiveKernel(comm->fabric, comm->rank, comm->ranks, comm->collectives++,
                                   {count, root}, from, to));
    });
  });
}

ncclResult_t ncclAllReduce(const void* source, void* target, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t handle) {
  using repliq::DType;
  static const std::map<ncclDataType_t, std::pair<DType, std::size_t>> floats{
      {ncclFloat64, {DType::f64, 8}},
      {ncclFloat32, {DType::f32, 4}},
      {ncclFloat16, {DType::f16, 2}},
      {ncclBfloat16, {DType::bf16, 2}}};
  return nccl_call(__func__, [&](Machine& machine) {
    require(floats.contains(type) && source == target && operation == ncclSum,
            "only sums of floats, in place, are simulated; a switch cannot reduce with ncclAvg");
    const auto [dtype, width] = floats.at(type);
    require(reinterpret_cast<std::uintptr_t>(target) % width == 0,
            "NCCL was given a misaligned buffer");
    const sim::Fabric::Collective collective{count * width, 0, dtype};
    require_idle(*comm);
    comm->fabric->ranks[comm->rank].asked_to_reduce = true;
    return ask(machine, *comm, count, ncclUint8, 0, handle, [=, &machine](sim::Stream& stream) {
      std::byte* values = claim(machine, *comm, stream, target, collective.bytes, sim::Use::write);
      launch(machine, *comm, stream,
             sim::CollectiveKernel(comm->fabric, comm->rank, comm->ranks, comm->collectives++,
                                   collective, values, values));
    });
  });
}

ncclResult_t ncclSend(const void* source, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return transfer(__func__, true, source, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* target, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return transfer(__func__, false, target, count, type, peer, comm, stream);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return nccl_call(__func__, [&](Machine& machine) {
    require(comm != nullptr && comm->state != State::gone, "a destroyed communicator was polled");
    if (comm->state == State::joining) try_to_join(*comm);
    if (!comm->unlaunched.empty() && !comm->in_open_group && may_launch(*comm) &&
        comm->polls_until_launch-- <= 0) {
      --machine.launches_in_progress;
      for (const auto& start : std::exchange(comm->unlaunched, {})) start();
    }
    if (comm->state == State::finalizing && comm->kernels_done == comm->kernels_asked) {
      comm->state = State::finalized;
    }
    const bool busy = comm->state == State::joining || comm->state == State::finalizing ||
                      !comm->unlaunched.empty();
    *state = comm->error == ncclSuccess && busy ? ncclInProgress : comm->error;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return nccl_call(__func__, [&](Machine&) {
    require_idle(*comm);
    enlist(*comm);
    comm->state = State::finalizing;
    return ncclInProgress;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return nccl_call(__func__, [&](Machine& machine) {
    require(comm->state == State::finalized,
            "a communicator was destroyed before it was finalized");
    retire(machine, *comm);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return nccl_call(__func__, [&](Machine& machine) {
    if (comm->kernels_done < comm->kernels_asked) comm->fabric->ranks[comm->rank].aborted = true;
    retire(machine, *comm);
    return ncclSuccess;
  });
}
