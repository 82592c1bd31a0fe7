#include "reduce/reductions.hpp"

#include <algorithm>
#include <cmath>
#include <thread>

namespace repliq::detail {
namespace {

std::string_view name_of(Operation operation) {
  return operation == Operation::sum ? "sum" : "average";
}

bool gpus_can_reduce(const LocalState& local, const Group& group) {
  const std::vector<Device>& devices = local.backend().devices();
  const bool one_gpu =
      group.peers().ranks() == 1 && !local.backend().is_host() &&
      std::ranges::count(devices, devices[0].ordinal(), &Device::ordinal) == std::ssize(devices);
  return one_gpu || group.fabric().transport->gpu_sums() != nullptr;
}

/// What is queued may still write the working copies, or the caller's memory after it has gone.
void let_gpus_settle(Backend& backend) noexcept try {
  const Clock::time_point give_up = Clock::now() + std::chrono::seconds(1);
  for (const Device device : backend.devices()) {
    while (!backend.idle(backend.queue(device, Lane::collective)) && Clock::now() < give_up)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
} catch (const std::exception&) {
  // A GPU that has faulted runs nothing more.
}

struct Release {
  void operator()(ReductionInputs* inputs) const noexcept { inputs->release(); }
};

}  // namespace

Reductions::Reductions(LocalState& local, Group& group)
    : local_(local),
      group_(group),
      inputs_(local),
      plan_(std::make_shared<ReductionPlan>(group.fabric().devices_of_ranks)),
      on_gpus_(gpus_can_reduce(local, group) ? make_gpu_reducer(inputs_, group.fabric()) : nullptr),
      on_host_(make_host_reducer(inputs_, group, on_gpus_ != nullptr)) {}

void Reductions::run(std::span<const Contribution> contributions, Operation operation) {
  group_.run(name_of(operation), [&](Call& call) {
    const std::unique_ptr<ReductionInputs, Release> until_done(&inputs_);
    operation_ = operation;
    inputs_.assemble(contributions);
    call.attempt([&] {
      inputs_.check();
      inputs_.mark_all_ready();
    });
    reduce(call, group_.fabric().bucket_bytes);
  });
}

void Reductions::start(std::span<const Contribution> contributions, Operation operation) {
  const std::string_view description = operation == Operation::sum ? "start_sum" : "start_average";
  group_.refuse_if_started(description);
  if (group_.ranks() > 1 && !group_.endpoint().allows_threads()) {
    group_.run(description, [&](Call& call) {
      call.refuse(fmt::format(
          "{} needs a thread: start MPI with MPI_Init_thread and MPI_THREAD_MULTIPLE, or let the "
          "context start it",
          description));
    });
  }
  std::unique_ptr<ReductionInputs, Release> unless_started(&inputs_);
  inputs_.assemble(contributions);
  operation_ = operation;
  group_.start(description, *this);
  for (const ReductionInputs::Member& member : unless_started.release()->members())
    member.copy->busy = true;
}

void Reductions::wait() {
  inputs_.mark_all_ready();
  group_.wait_for_background_call();
}

std::exception_ptr Reductions::finish() noexcept {
  inputs_.abandon();
  std::exception_ptr error = group_.join();
  for (const ReductionInputs::Member& member : inputs_.members()) member.copy->busy = false;
  inputs_.release();
  return error;
}

void Reductions::run_in(Call& call) {
  call.depend_on_caller([this] {
    const std::string* name = inputs_.last_unready();
    return name != nullptr ? fmt::format("has not marked array {} ready", quote(*name)) : "";
  });
  call.attempt([&] { inputs_.check(); });
  // The first bucket cannot start before all its arrays are ready, so these are smaller.
  reduce(call, group_.fabric().bucket_bytes / 4);
}

void Reductions::reduce(Call& call, std::size_t gpu_bucket_bytes) {
  const Call::Subject subject(call, [&] {
    const std::vector<NamedArray>& arrays = inputs_.members().front().copy->arrays;
    return arrays.empty() ? "" : name_arrays(arrays.front().name, arrays.size());
  });
  const bool has_integers = inputs_.members().front().copy->has_integers();
  const bool needs_host = !on_gpus_ || has_integers;
  call.attempt([&] {
    for (const ReductionInputs::Member& member : inputs_.members()) {
      member.copy->require_arithmetic();
      if (std::isfinite(member.weight) && member.weight >= 0) continue;
      reject("the weight on device {} is {}, and must be finite and not negative",
             member.copy->device.index(), member.weight);
    }
    if (on_gpus_) on_gpus_->prepare(gpu_bucket_bytes, plan_->of(call.rank()));
    if (needs_host) on_host_->prepare(gpu_bucket_bytes, plan_->of(call.rank()));
  });
  call.agree();
  call.keep(plan_);
  plan_->agree(call, inputs_, operation_);

  for (const ReductionInputs::Member& member : inputs_.members()) member.copy->lend_to(call);
  bool has_written = false;
  try {
    // Arrays that are still being computed cannot be checked before others are written.
    if (has_integers && operation_ == Operation::sum && !call.overlaps_caller())
      on_host_->rehearse(call, *plan_);
    has_written = true;
    if (on_gpus_) on_gpus_->run(call, *plan_);
    if (needs_host) on_host_->run(call, *plan_);
    call.attempt([&] {
      if (inputs_.abandoned()) reject("the {} was dropped before its wait", name_of(operation_));
    });
    call.agree();  // Until then others may be reading this rank's scratch memory.
  } catch (const AgreedError&) {
    for (const ReductionInputs::Member& member : inputs_.members()) {
      if (has_written) member.copy->invalidate();
    }
    throw;
  } catch (...) {
    let_gpus_settle(local_.backend());
    for (const ReductionInputs::Member& member : inputs_.members()) {
      member.copy->invalidate();
      member.copy->withdraw();
    }
    throw;
  }
}

}  // namespace repliq::detail
