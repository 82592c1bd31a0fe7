#include <utility>

#include <repliq/average.hpp>

#include "api/access.hpp"
#include "api/context_state.hpp"
#include "reduce/drift.hpp"
#include "reduce/multicast.hpp"

namespace repliq {

using detail::Operation;

namespace {

/// Throws if there is no contribution, and so no context in which to tell the other ranks.
const std::shared_ptr<detail::ContextState>& context_of(
    std::span<const Contribution> contributions) {
  if (contributions.empty()) detail::reject("no working copy was given");
  return detail::Access::context(contributions.front().copy);
}

Reduction start(Contributions contributions, Operation operation) {
  const std::shared_ptr<detail::ContextState>& context = context_of(contributions);
  context->reductions->start(contributions, operation);
  return detail::Access::reduction({context, context->reductions.get()});
}

}  // namespace

void average(Contributions contributions) {
  context_of(contributions)->reductions->run(contributions, Operation::average);
}

void sum(Contributions contributions) {
  context_of(contributions)->reductions->run(contributions, Operation::sum);
}

void broadcast(Contributions contributions, int root) {
  context_of(contributions)->reductions->run(contributions, Operation::broadcast, root);
}

void multicast(Contributions contributions, MulticastRole role) {
  const detail::ContextState& context = *context_of(contributions);
  detail::MulticastState(context.local, context.group, contributions, role).run();
}

Multicast start_multicast(Contributions contributions, MulticastRole role) {
  const detail::ContextState& context = *context_of(contributions);
  auto state =
      std::make_shared<detail::MulticastState>(context.local, context.group, contributions, role);
  state->start();
  return detail::Access::multicast(std::move(state));
}

Multicast::~Multicast() = default;

void Multicast::wait() {
  if (!state_) detail::reject("this multicast has been moved from");
  state_->wait();
}

VerifyReport verify(Contributions contributions) {
  const detail::ContextState& context = *context_of(contributions);
  return find_drift(*context.local, *context.group, contributions);
}

Reduction start_average(Contributions contributions) {
  return start(contributions, Operation::average);
}

Reduction start_sum(Contributions contributions) { return start(contributions, Operation::sum); }

Reduction::~Reduction() {
  if (running_ && !running_->group().is_forked()) running_->finish();
}

void Reduction::ready(std::string_view name) { running().inputs().mark_ready(name, std::nullopt); }

void Reduction::ready(std::string_view name, Device device) {
  running().inputs().mark_ready(name, device);
}

void Reduction::wait() {
  running().wait();
  if (const std::exception_ptr error = std::exchange(running_, nullptr)->finish())
    std::rethrow_exception(error);
}

detail::Reductions& Reduction::running() const {
  if (!running_) detail::reject("this reduction has been waited for");
  running_->group().refuse_if_forked("a reduction");
  return *running_;
}

}  // namespace repliq
