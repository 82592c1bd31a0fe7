#include "group/nccl/clique.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "device/cuda/runtime.hpp"
#include "group/nccl/teardown.hpp"
#include "group/nccl_transport.hpp"

namespace repliq::detail {

void check_nccl(ncclResult_t status, std::string_view call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  const std::string_view details = ncclGetLastError(nullptr);
  fail(ErrorCode::transport, "{} failed: {}{}{}", call, ncclGetErrorString(status),
       details.empty() ? "" : ": ", details);
}

Clique::Clique(Backend& backend, const Group& group, std::vector<std::vector<int>> numbering)
    : backend_(backend),
      rank_(group.rank()),
      node_ranks_(group.peers().node_ranks().size()),
      may_regroup_(group.endpoint().tenure() != nullptr),
      numbering_(std::move(numbering)),
      guard_(group, [this] { abort_if_stuck(); }) {
  for (const Device device : backend.devices()) {
    const int number = numbering_[rank_][device.index()];
    if (members_.empty() || number > members_.back().nccl_rank) {
      members_.push_back({backend.queue(device, Lane::collective), number});
    }
  }
}

GpuLinks::Turn Clique::try_turn() {
  if (collective_waits_ || aborted_ || turn_taken_.exchange(true)) return nullptr;
  return {&turn_taken_, [](std::atomic<bool>* taken) { *taken = false; }};
}

GpuLinks::Turn Clique::wait_for_turn(Call& call) {
  collective_waits_ = true;
  call.wait("an NCCL transfer", [&] { return !turn_taken_.exchange(true); });
  collective_waits_ = false;
  return {&turn_taken_, [](std::atomic<bool>* taken) { *taken = false; }};
}

void Clique::run(const Exchange& exchange, Clock::duration timeout) {
  const int own = numbering_[rank_][exchange.device.index()];
  const int peer = numbering_[exchange.peer].at(exchange.peer_device);
  const Member& member = *std::ranges::find(members_, own, &Member::nccl_rank);
  guard_.set_patience(timeout);
  const Clock::time_point start = Clock::now();
  const auto poll = [&](const auto& finished) {
    for (;; back_off(Clock::now() - start)) {
      const bool over = finished();
      if (settled() && over) return;
      if (Clock::now() - start < timeout) continue;
      fail(ErrorCode::timeout, "an NCCL transfer with rank {} timed out", exchange.peer);
    }
  };
  const auto enqueue = [&](const Member& each) {
    if (&each != &member) return;
    cudaStream_t stream = member.queue.stream.handle();
    for (const Bytes buffer : exchange.buffers) {
      check_nccl(exchange.sends ? ncclSend(buffer.data(), buffer.size(), ncclUint8, peer,
                                           member.communicator, stream)
                                : ncclRecv(buffer.data(), buffer.size(), ncclUint8, peer,
                                           member.communicator, stream),
                 exchange.sends ? "ncclSend" : "ncclRecv");
    }
  };
  try {
    {
      const DriverGate::Closure no_driver_calls(backend_.driver_gate());
      poll([&] { return no_driver_calls.drained(); });
      start_group(enqueue);
      poll([] { return true; });
    }
    const Event landed = backend_.record(member.queue);
    poll([&] { return done(landed); });
  } catch (...) {
    abort();
    throw;
  }
}

void Clique::connect(Call& call, const ncclUniqueId& id, int nccl_ranks) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  as_group(call, "NCCL to connect", [&](Member& member) {
    const CurrentGpu gpu(member.queue.device.ordinal());
    check_nccl(
        ncclCommInitRankConfig(&member.communicator, nccl_ranks, id, member.nccl_rank, &config),
        "ncclCommInitRankConfig");
  });
}

void Clique::launch(Call& call, FunctionRef<void(const Member&)> enqueue) {
  const DriverGate::Closure no_driver_calls(backend_.driver_gate());
  wait(call, "another thread's call to the GPU driver", [&] { return no_driver_calls.drained(); });
  as_group(call, "NCCL to launch", enqueue);
}

std::vector<Event> Clique::record() const {
  std::vector<Event> events;
  events.reserve(members_.size());
  for (const Member& member : members_) events.push_back(backend_.record(member.queue));
  return events;
}

void Clique::all_reduce(Call& call, std::span<std::byte* const> buffers, std::size_t bytes,
                        DType dtype) {
  const ncclDataType_t type = dtype == DType::f64   ? ncclFloat64
                              : dtype == DType::f32 ? ncclFloat32
                              : dtype == DType::f16 ? ncclFloat16
                                                    : ncclBfloat16;
  launch(call, [&](const Member& member) {
    std::byte* buffer = buffers[member.queue.device.index()];
    check_nccl(ncclAllReduce(buffer, buffer, 8 * bytes / bits(dtype), type, ncclSum,
                             member.communicator, member.queue.stream.handle()),
               "ncclAllReduce");
  });
}

void Clique::broadcast(Call& call, std::span<std::byte* const> buffers, std::size_t bytes,
                       int root) {
  launch(call, [&](const Member& member) {
    std::byte* buffer = buffers[member.queue.device.index()];
    check_nccl(ncclBroadcast(buffer, buffer, bytes, ncclUint8, numbering_[root].front(),
                             member.communicator, member.queue.stream.handle()),
               "ncclBroadcast");
  });
}

void Clique::wait(Call& call, std::string_view what, FunctionRef<bool()> done) {
  call.wait(what, [&] {
    if (call.alarm_raised()) throw Alarm();
    const bool finished = done();
    return settled() && finished;  // In this order, as a failed kernel may also finish.
  });
}

void Clique::close(Call& call) {
  const Turn turn = wait_for_turn(call);
  as_group(call, "NCCL to finish", [](Member& member) {
    check_nccl(ncclCommFinalize(member.communicator), "ncclCommFinalize");
  });
  const std::unique_lock lock = lock_communicators();
  for (Member& member : members_) {
    const CurrentGpu gpu(member.queue.device.ordinal());
    ncclComm_t communicator = std::exchange(member.communicator, nullptr);
    may_end_in_background()
        ? start_teardown(ncclCommDestroy, communicator, member.queue.device.ordinal())
        : check_nccl(ncclCommDestroy(communicator), "ncclCommDestroy");
  }
}

void Clique::abort() noexcept {
  aborted_ = true;
  std::call_once(abort_once_, [this] { start_abort(); });
  if (awaits_abort_) wait_for_nccl_teardown();
}

void Clique::start_abort() noexcept {
  // If a launch is stuck, only the abort can end it, and so must go ahead without the lock.
  std::unique_lock lock(communicators_mutex_, std::defer_lock);
  for (const auto start = Clock::now();
       !lock.try_lock() && Clock::now() - start < std::chrono::seconds(1);)
    back_off(Clock::now() - start);
  // An abort can block on the process's other members, so all of them start before any is awaited.
  for (Member& member : members_) {
    ncclComm_t communicator = std::exchange(member.communicator, nullptr);
    if (communicator == nullptr) continue;
    start_teardown(ncclCommAbort, communicator, member.queue.device.ordinal());
    awaits_abort_ = !may_end_in_background();
  }
}

bool Clique::may_end_in_background() const noexcept {
  // A launch that is under way could still put a kernel behind the events that guard its buffers.
  // With several GPUs, NCCL's frees could deadlock with a launch that has reached only some.
  return may_regroup_ && !is_launching_ && members_.size() == 1 &&
         has_room_for_a_communicator(members_.front().queue.device.ordinal(), node_ranks_);
}

void Clique::abort_if_stuck() noexcept try {
  const auto is_idle = [&](const Member& member) { return backend_.idle(member.queue); };
  if (std::ranges::all_of(members_, is_idle)) return;
  was_stuck_ = !aborted_;
  abort();
} catch (const std::exception&) {
  // The GPU has faulted, which ends its kernels too.
}

void Clique::as_group(Call& call, std::string_view what, FunctionRef<void(Member&)> each) {
  guard_.set_patience(call.group().timeout());
  start_group(each);
  wait(call, what, [] { return true; });
}

void Clique::start_group(FunctionRef<void(Member&)> each) {
  const std::unique_lock lock = lock_communicators();
  is_launching_ = true;
  // NCCL switches to each member's GPU and then back to whichever was current.
  const CurrentGpu gpu(members_.front().queue.device.ordinal());
  check_nccl(ncclGroupStart(), "ncclGroupStart");
  try {
    for (Member& member : members_) each(member);
  } catch (...) {
    ncclGroupEnd();
    throw;
  }
  check_nccl(ncclGroupEnd(), "ncclGroupEnd");
}

std::unique_lock<std::mutex> Clique::lock_communicators() const {
  std::unique_lock lock(communicators_mutex_);
  guard_.note_poll();
  if (was_stuck_) {
    fail(ErrorCode::timeout,
         "NCCL was aborted, as its kernels did not end while this rank was held up, probably by a "
         "thread that waits for them to free memory");
  }
  if (aborted_) fail(ErrorCode::transport, "NCCL was aborted after a transfer failed");
  return lock;
}

bool Clique::settled() const {
  const std::unique_lock lock = lock_communicators();
  bool all = true;
  for (const Member& member : members_) {
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(member.communicator, &state), "ncclCommGetAsyncError");
    check_nccl(state, "NCCL");
    all &= state == ncclSuccess;
  }
  if (all) is_launching_ = false;
  return all;
}

}  // namespace repliq::detail
