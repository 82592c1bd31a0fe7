#include <utility>

#include <repliq/context.hpp>

#include "api/access.hpp"
#include "api/context_state.hpp"
#include "group/nccl_transport.hpp"

namespace repliq {

Context::Context(const Options& options)
    : state_(std::make_shared<detail::ContextState>(std::nullopt, options)) {}

Context::Context(MPI_Comm communicator, const Options& options)
    : state_(std::make_shared<detail::ContextState>(communicator, options)) {}

Context::Context(std::shared_ptr<detail::ContextState> state) : state_(std::move(state)) {}

Context::~Context() { close(std::uncaught_exceptions() > state_->exceptions_at_start); }

void Context::close(bool in_haste) noexcept { state_->close(in_haste); }

int Context::rank() const noexcept { return state_->group->rank(); }
int Context::ranks() const noexcept { return state_->group->peers().ranks(); }
int Context::node() const noexcept { return state_->group->peers().node(); }
int Context::nodes() const noexcept { return state_->group->peers().nodes(); }
int Context::local_rank() const noexcept { return state_->group->peers().local_rank(); }

std::span<const Device> Context::devices() const noexcept {
  return state_->local->backend().devices();
}

Device Context::device(int index) const {
  if (index < 0 || index >= std::ssize(devices())) {
    detail::reject("there is no device {}; this rank has {}", index, devices().size());
  }
  return devices()[index];
}

std::size_t Context::index_of(Device device) const {
  return state_->local->backend().index_of(device);
}

Device Context::current_device() const { return state_->local->current_device(); }

MemoryManager& Context::memory() const {
  if (!state_->local->memory) detail::reject("the context has been closed");
  return *state_->local->memory;
}

Workspaces& Context::workspaces() const {
  if (!state_->local->workspaces) detail::reject("the context has been closed");
  return *state_->local->workspaces;
}

std::vector<std::string> Context::all_gather(std::string_view bytes) {
  std::vector<std::string> all;
  state_->group->run("all_gather", [&](detail::Call& call) {
    call.agree();
    all = call.all_gather(std::string(bytes));
  });
  return all;
}

void Context::synchronize() const {
  detail::wait_for_nccl_teardown();
  state_->group->synchronize();
}

Counters Context::counters() const { return state_->local->traffic().read(); }

bool Context::failed() const noexcept { return state_->group->failed(); }

void Context::fail(std::string_view cause) { state_->fail_alone(cause); }

std::uint64_t Context::collective_calls() const noexcept { return state_->group->calls(); }

Regrouping Context::regroup() { return state_->regroup(); }
void Context::commit_step() { state_->commit_step(); }
void Context::abort_step() { state_->abort_step(); }
void Context::confirm_membership() const { state_->group->require_member(false, "go on"); }

std::vector<std::string> Context::ask_members(std::string_view question) {
  return state_->ask_members(std::string(question));
}

std::vector<Question> Context::questions() const {
  std::vector<Question> all;
  if (const detail::Membership* membership = state_->membership()) {
    for (auto& [newcomer, text] : membership->questions())
      all.push_back({newcomer, std::move(text), membership->own_host()});
  }
  return all;
}

void Context::answer(const Question& question, std::string_view text) {
  if (detail::Membership* membership = state_->membership())
    membership->answer(question.newcomer, std::string(text));
}

bool Context::survives() const noexcept { return state_->survival() != nullptr; }
bool Context::is_newcomer() const noexcept { return survives() && state_->survival()->is_newcomer; }
bool Context::should_regroup() const noexcept {
  return survives() &&
         (failed() || state_->group->is_outsider() || state_->survival()->has_applicants);
}

void Context::refuse(std::string_view call, std::string_view cause) {
  state_->group->run(call, [&](detail::Call& refused) { refused.refuse(cause); });
}

DeviceScope::DeviceScope(const Context& context, Device device)
    : state_(detail::Access::state(context)) {
  const std::size_t index = context.index_of(device);
  previous_ordinal_ = state_->local->backend().activate(device.ordinal());
  state_->local->backend().push_current_device(index);
}

DeviceScope::~DeviceScope() {
  state_->local->backend().pop_current_device();
  try {
    state_->local->backend().activate(previous_ordinal_);
  } catch (const std::exception& error) {
    state_->group->log().error(error.what());
  }
}

}  // namespace repliq
