#include "comm/nccl/clique.hpp"

#include <future>
#include <thread>
#include <utility>

#include "core/fail.hpp"
#include "device/cuda/runtime.hpp"

namespace repliq::detail {

void check_nccl(ncclResult_t status, std::string_view call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  const std::string_view details = ncclGetLastError(nullptr);
  fail(ErrorCode::transport, "{} failed: {}{}{}", call, ncclGetErrorString(status),
       details.empty() ? "" : ": ", details);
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

std::vector<Event> Clique::launch(Call& call, const std::function<void(const Member&)>& enqueue) {
  {
    const DriverGate::Closure no_driver_calls(backend_.driver_gate());
    wait(call, "another thread's call to the GPU driver",
         [&] { return no_driver_calls.drained(); });
    as_group(call, "NCCL to launch", enqueue);
  }
  std::vector<Event> events;
  events.reserve(members_.size());
  for (const Member& member : members_) events.push_back(backend_.record(member.queue));
  return events;
}

void Clique::wait(Call& call, std::string_view what, const std::function<bool()>& done) {
  call.wait(what, [&] {
    if (call.alarm_raised()) throw Alarm();
    const bool finished = done();
    return settled() && finished;  // In this order, as a failed kernel may also finish.
  });
}

void Clique::close(Call& call) {
  as_group(call, "NCCL to finish", [](Member& member) {
    check_nccl(ncclCommFinalize(member.communicator), "ncclCommFinalize");
  });
  for (Member& member : members_) {
    check_nccl(ncclCommDestroy(std::exchange(member.communicator, nullptr)), "ncclCommDestroy");
  }
}

void Clique::abort() noexcept {
  // An abort can block, on the process's other members too, so each gets a thread that can be left
  // behind.
  std::vector<std::future<void>> aborts;
  try {
    for (Member& member : members_) {
      ncclComm_t communicator = std::exchange(member.communicator, nullptr);
      if (communicator == nullptr || cuda_is_unloading()) continue;
      std::packaged_task<void()> task([communicator, ordinal = member.queue.device.ordinal()] {
        adopt_gpu(ordinal);
        ncclCommAbort(communicator);
      });
      aborts.push_back(task.get_future());
      std::thread(std::move(task)).detach();
    }
  } catch (const std::exception&) {
    // Without a thread, the communicator goes with the process.
  }
  const auto give_up = Clock::now() + std::chrono::seconds(3);
  for (const std::future<void>& finished : aborts) finished.wait_until(give_up);
}

void Clique::as_group(Call& call, std::string_view what, const std::function<void(Member&)>& each) {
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
  wait(call, what, [] { return true; });
}

bool Clique::settled() const {
  bool all = true;
  for (const Member& member : members_) {
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(member.communicator, &state), "ncclCommGetAsyncError");
    check_nccl(state, "NCCL");
    all &= state == ncclSuccess;
  }
  return all;
}

}  // namespace repliq::detail
