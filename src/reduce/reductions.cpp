#include "reduce/reductions.hpp"

#include <algorithm>
#include <cmath>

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
  return one_gpu || group.fabric().devices.transport->gpu_collectives() != nullptr;
}

struct Release {
  void operator()(ReductionInputs* inputs) const noexcept { inputs->release(); }
};

}  // namespace

Reductions::Reductions(LocalState& local, Group& group)
    : local_(local),
      group_(group),
      inputs_(local),
      on_gpus_(gpus_can_reduce(local, group) ? make_gpu_reducer(inputs_, group.fabric()) : nullptr),
      on_host_(make_host_reducer(inputs_, group, on_gpus_ != nullptr)) {}

void Reductions::run(std::span<const Contribution> contributions, Operation operation, int root) {
  const bool is_broadcast = operation == Operation::broadcast;
  const std::string broadcast =
      is_broadcast ? fmt::format("broadcast of working copies from rank {}", root) : "";
  group_.run(is_broadcast ? broadcast : name_of(operation), [&](Call& call) {
    const std::unique_ptr<ReductionInputs, Release> until_done(&inputs_);
    operation_ = operation;
    inputs_.assemble(contributions);
    call.attempt([&] {
      call.require_rank(root, "root");
      if (is_broadcast) inputs_.weigh_first_device_alone(root == call.rank() ? 1 : 0);
      inputs_.check();
      inputs_.mark_all_ready();
    });
    reduce(call);
    order_streams();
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
    ++member.copy->busy;
}

void Reductions::wait() {
  inputs_.mark_all_ready();
  group_.wait_for_background_call();
}

void Reductions::order_streams() {
  for (std::size_t device = 0; device < ends_.size(); ++device) {
    const ReductionInputs::Member& member = inputs_.members()[device];
    local_.backend().order_after({member.copy->device, member.stream}, ends_[device]);
  }
  ends_.clear();
}

std::exception_ptr Reductions::finish() noexcept {
  inputs_.abandon();
  std::exception_ptr error = group_.join();
  try {
    order_streams();
  } catch (const std::exception&) {
    ends_.clear();
    error = std::current_exception();
  }
  for (const ReductionInputs::Member& member : inputs_.members()) --member.copy->busy;
  inputs_.release();
  return error;
}

void Reductions::run_in(Call& call) {
  call.depend_on_caller([this] {
    const std::string* name = inputs_.last_unready();
    return name != nullptr ? fmt::format("has not marked array {} ready", quote(*name)) : "";
  });
  call.attempt([&] { inputs_.check(); });
  reduce(call);
}

void Reductions::prepare(Call& call, bool needs_host) {
  offers_.clear();
  for (const ReductionInputs::Member& member : inputs_.members()) {
    if (operation_ != Operation::broadcast) member.copy->require_arithmetic();
    if (!std::isfinite(member.weight) || member.weight < 0) {
      reject("the weight on device {} is {}, and must be finite and not negative",
             member.copy->device.index(), member.weight);
    }
    offers_.push_back({.description_hash = member.copy->description_hash(),
                       .factor = {member.weight},
                       .is_target = operation_ != Operation::broadcast || member.weight == 0});
  }
  const Buckets* buckets = needs_host ? &on_host_->prepare(call, operation_, offers_) : nullptr;
  if (on_gpus_) buckets = &on_gpus_->prepare(call, operation_, offers_);
  if (buckets != nullptr) inputs_.start_on_marks(buckets->floats());
}

void Reductions::reduce(Call& call) {
  const Call::Subject subject(call, [&] {
    const std::vector<NamedArray>& arrays = inputs_.members().front().copy->arrays;
    return arrays.empty() ? "" : name_arrays(arrays.front().name, arrays.size());
  });
  ends_.clear();
  const bool has_integers =
      operation_ != Operation::broadcast && inputs_.members().front().copy->has_integers();
  const bool needs_host = !on_gpus_ || has_integers;
  call.attempt([&] { prepare(call, needs_host); });
  const ReductionPlan& plan = agree_on_plan(call);

  for (const ReductionInputs::Member& member : inputs_.members()) member.copy->lend_to(call);
  bool has_written = false;
  try {
    // Arrays that are still being computed cannot be checked before others are written.
    if (has_integers && operation_ == Operation::sum && !call.overlaps_caller())
      on_host_->rehearse(call, plan);
    has_written = true;
    if (on_gpus_) on_gpus_->enqueue(call, plan);
    if (on_gpus_ && needs_host) on_gpus_->wait(call);
    if (needs_host) on_host_->run(call, plan);
    conclude(call, needs_host);
  } catch (const AgreedError&) {
    for (const ReductionInputs::Member& member : inputs_.members()) {
      if (has_written) member.copy->invalidate();
    }
    throw;
  } catch (...) {
    if (on_gpus_) on_gpus_->abort();
    let_gpus_settle(local_.backend(), group_.timeout());
    withdraw();
    throw;
  }
}

const ReductionPlan& Reductions::agree_on_plan(Call& call) try {
  return plans_.agree(call, inputs_, operation_, offers_);
} catch (const FatalError&) {
  // Other ranks may be past the agreement, and writing. That matters if the copies are used again.
  if (group_.endpoint().tenure() == nullptr) throw;
  for (const ReductionInputs::Member& member : inputs_.members()) member.copy->lend_to(call);
  withdraw();
  throw;
}

void Reductions::withdraw() {
  for (const ReductionInputs::Member& member : inputs_.members()) {
    member.copy->invalidate();
    member.copy->withdraw(group_);
  }
}

void Reductions::conclude(Call& call, bool needs_host) {
  // Once the GPUs have been waited for, an agreement shows that no rank has aborted NCCL.
  const bool needs_agreement =
      call.overlaps_caller() || (needs_host && (on_gpus_ || on_host_->needs_barrier()));
  const bool was_dropped = inputs_.abandoned();
  if (needs_agreement && call.agree(was_dropped ? 1 : 0) != 0) {
    if (on_gpus_) on_gpus_->wait(call);
    call.attempt([&] {
      if (was_dropped) reject("the {} was dropped before its wait", name_of(operation_));
    });
    call.agree();
  }
  if (!needs_host) on_gpus_->detach(call, ends_);
}

}  // namespace repliq::detail
