#include "reduce/multicast.hpp"

namespace repliq::detail {
namespace {

constexpr const char* description = "multicast";

}  // namespace

MulticastState::MulticastState(std::shared_ptr<LocalState> local, std::shared_ptr<Group> group,
                               std::span<const Contribution> contributions, MulticastRole role)
    : local_(std::move(local)), group_(std::move(group)), role_(role), inputs_(*local_) {
  inputs_.assemble(contributions);
  inputs_.weigh_first_device_alone(role == MulticastRole::source ? 1 : 0);
  group_->run(description, [&](Call& call) { agree(call); });
}

MulticastState::~MulticastState() { join(); }

void MulticastState::agree(Call& call) {
  std::vector<Offer> offers;
  call.attempt([&] {
    inputs_.check(role_ == MulticastRole::source);
    inputs_.mark_all_ready();
    for (const ReductionInputs::Member& member : inputs_.members()) {
      offers.push_back({.description_hash = member.copy->description_hash(),
                        .factor = {member.weight},
                        .is_target = role_ == MulticastRole::target});
    }
    if (call.fabric().devices.transport->gpu_collectives() != nullptr) {
      on_gpus_ = make_gpu_reducer(inputs_, call.fabric());
      on_gpus_->prepare(call, Operation::multicast, offers);
    } else {
      on_host_ = make_host_multicaster(inputs_, *group_);
      on_host_->prepare(call, Operation::multicast, offers);
    }
  });
  plan_ = &plans_.agree(call, inputs_, Operation::multicast, offers);
}

void MulticastState::transfer(Call& call) {
  const bool is_target = role_ == MulticastRole::target;
  for (const ReductionInputs::Member& member : inputs_.members()) {
    member.copy->lend_to(call);
    if (is_target) member.copy->invalidate();
  }
  try {
    if (plan_->has_targets() && on_gpus_) {
      on_gpus_->enqueue(call, *plan_);
      on_gpus_->wait(call);
    } else if (plan_->has_targets()) {
      on_host_->run(call, *plan_);
    }
    call.agree();  // This shows that no rank has aborted NCCL, or still reads this one's memory.
  } catch (...) {
    if (on_gpus_) on_gpus_->abort();
    let_gpus_settle(local_->backend(), group_->timeout());
    throw;
  }
  for (const ReductionInputs::Member& member : inputs_.members()) {
    if (is_target) *member.copy->valid = true;
  }
  has_succeeded_ = true;
}

void MulticastState::run() {
  group_->run(description, [&](Call& call) { transfer(call); });
}

void MulticastState::start() {
  group_->start_ahead(description, [this](Call& call) { transfer(call); });
  is_started_ = true;
  for (const ReductionInputs::Member& member : inputs_.members()) ++member.copy->busy;
}

void MulticastState::join() {
  if (!has_succeeded_ && is_started_) group_->wait_for_call_ahead();
  if (!is_started_.exchange(false)) return;
  for (const ReductionInputs::Member& member : inputs_.members()) --member.copy->busy;
}

void MulticastState::wait() {
  if (!has_succeeded_) group_->refuse_if_forked("a multicast");
  join();
  if (has_succeeded_) return;
  group_->require_sound();
  reject("the multicast was cut short by the end of its context");
}

}  // namespace repliq::detail
