#include "store/working/reductions.hpp"

#include <algorithm>
#include <cmath>
#include <thread>

#include "comm/mpi_library.hpp"

namespace repliq::detail {
namespace {

std::string_view name_of(Operation operation) {
  return operation == Operation::sum ? "sum" : "average";
}

bool gpus_can_reduce(const Runtime& runtime) {
  const std::vector<Device>& devices = runtime.backend().devices();
  const bool one_gpu =
      runtime.job.channel().ranks() == 1 && !runtime.backend().is_host() &&
      std::ranges::count(devices, devices[0].ordinal(), &Device::ordinal) == std::ssize(devices);
  return one_gpu || runtime.transport->gpu_sums() != nullptr;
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

struct Disband {
  void operator()(Party* party) const noexcept { party->disband(); }
};

}  // namespace

Reductions::Reductions(Runtime& runtime)
    : runtime_(runtime),
      party_(runtime),
      terms_(std::make_shared<Terms>(runtime.devices_of_ranks)),
      on_gpus_(gpus_can_reduce(runtime) ? make_gpu_reducer(party_) : nullptr),
      on_host_(make_host_reducer(party_, on_gpus_ != nullptr)) {}

void Reductions::run(std::span<const Contribution> contributions, Operation operation) {
  runtime_.job.run(name_of(operation), [&](Call& call) {
    const std::unique_ptr<Party, Disband> until_done(&party_);
    operation_ = operation;
    party_.assemble(contributions);
    call.attempt([&] {
      party_.check();
      party_.mark_all_ready();
    });
    reduce(call, runtime_.settings.bucket_bytes);
  });
}

void Reductions::start(std::span<const Contribution> contributions, Operation operation) {
  const std::string_view description = operation == Operation::sum ? "start_sum" : "start_average";
  Job& job = runtime_.job;
  job.refuse_if_started(description);
  if (job.channel().ranks() > 1 && !mpi_allows_threads()) {
    job.run(description, [&](Call& call) {
      call.refuse(fmt::format(
          "{} needs a thread: start MPI with MPI_Init_thread and MPI_THREAD_MULTIPLE, or let the "
          "context start it",
          description));
    });
  }
  std::unique_ptr<Party, Disband> unless_started(&party_);
  party_.assemble(contributions);
  operation_ = operation;
  job.start(description, *this);
  for (const Party::Member& member : unless_started.release()->members()) member.copy->busy = true;
}

void Reductions::wait() {
  party_.mark_all_ready();
  runtime_.job.wait_for_errand();
}

std::exception_ptr Reductions::finish() noexcept {
  party_.abandon();
  std::exception_ptr error = runtime_.job.join();
  for (const Party::Member& member : party_.members()) member.copy->busy = false;
  party_.disband();
  return error;
}

void Reductions::carry_out(Call& call) {
  call.depend_on_caller([this] {
    const std::string* name = party_.last_unready();
    return name != nullptr ? fmt::format("has not marked array {} ready", quote(*name)) : "";
  });
  call.attempt([&] { party_.check(); });
  // The first bucket cannot start before all its arrays are ready, so these are smaller.
  reduce(call, runtime_.settings.bucket_bytes / 4);
}

void Reductions::reduce(Call& call, std::size_t gpu_bucket_bytes) {
  const Call::Subject subject(call, [&] {
    const std::vector<NamedArray>& arrays = party_.members().front().copy->arrays;
    return arrays.empty() ? "" : name_arrays(arrays.front().name, arrays.size());
  });
  const bool has_integers = party_.members().front().copy->has_integers();
  const bool needs_host = !on_gpus_ || has_integers;
  call.attempt([&] {
    for (const Party::Member& member : party_.members()) {
      member.copy->require_arithmetic();
      if (std::isfinite(member.weight) && member.weight >= 0) continue;
      reject("the weight on device {} is {}, and must be finite and not negative",
             member.copy->device.index(), member.weight);
    }
    if (on_gpus_) on_gpus_->prepare(gpu_bucket_bytes, terms_->of(call.rank()));
    if (needs_host) on_host_->prepare(gpu_bucket_bytes, terms_->of(call.rank()));
  });
  call.agree();
  call.keep(terms_);
  terms_->agree(call, party_, operation_);

  for (const Party::Member& member : party_.members()) member.copy->lend_to(call);
  bool has_written = false;
  try {
    // Arrays that are still being computed cannot be checked before others are written.
    if (has_integers && operation_ == Operation::sum && !call.overlaps_caller())
      on_host_->rehearse(call, *terms_);
    has_written = true;
    if (on_gpus_) on_gpus_->run(call, *terms_);
    if (needs_host) on_host_->run(call, *terms_);
    call.attempt([&] {
      if (party_.abandoned()) reject("the {} was dropped before its wait", name_of(operation_));
    });
    call.agree();  // Until then others may be reading this rank's scratch memory.
  } catch (const AgreedError&) {
    for (const Party::Member& member : party_.members()) {
      if (has_written) member.copy->invalidate();
    }
    throw;
  } catch (...) {
    let_gpus_settle(runtime_.backend());
    for (const Party::Member& member : party_.members()) {
      member.copy->invalidate();
      member.copy->withdraw();
    }
    throw;
  }
}

}  // namespace repliq::detail
