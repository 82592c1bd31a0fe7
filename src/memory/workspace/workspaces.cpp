#include <algorithm>
#include <utility>

#include <repliq/workspaces.hpp>

#include "memory/workspace/registry.hpp"

namespace repliq {

using namespace detail;

Workspaces::Workspaces(std::shared_ptr<Pools> pools, WorkspaceDebug debug)
    : registry_(std::make_shared<WorkspaceRegistry>(std::move(pools), debug)) {}

Workspace Workspaces::get(std::string_view name, const WorkspaceConfig& config) {
  if (std::optional<Workspace> found = find(name)) {
    if (found->config() != config) {
      reject("workspace {} exists with another configuration; destroy it first", quote(name));
    }
    return *std::move(found);
  }
  const auto thread = registry_->mine();
  const auto lock = thread->lock();
  const Device device = thread->pools()->backend().current_device();
  const auto state = std::make_shared<WorkspaceState>(thread->pools(), name, device, config);
  thread->table()[{device.index(), std::string(name)}] = state;
  return {thread, state};
}

Workspace Workspaces::get(std::string_view name) {
  std::optional<Workspace> found = find(name);
  return found ? *std::move(found) : get(name, registry_->default_config());
}

std::optional<Workspace> Workspaces::find(std::string_view name) const {
  auto thread = registry_->mine();
  const auto lock = thread->lock();
  auto state = thread->find(thread->pools()->backend().current_device(), name);
  return state ? std::optional(Workspace(thread, std::move(state))) : std::nullopt;
}

std::vector<Workspace> Workspaces::list() const {
  const auto thread = registry_->mine();
  const auto lock = thread->lock();
  std::vector<Workspace> all;
  for (const auto& [key, state] : thread->table()) all.push_back({thread, state});
  return all;
}

void Workspaces::destroy(std::string_view name) {
  const std::optional<Workspace> found = find(name);
  if (!found) return;
  const auto lock = found->thread_->lock();
  found->state_->require_open(false, "destroy");
  found->state_->destroy();
  found->thread_->table().erase({found->device().index(), found->name()});
}

void Workspaces::destroy_all() {
  const auto thread = registry_->mine();
  const auto lock = thread->lock();
  for (const auto& [key, state] : thread->table()) state->require_open(false, "destroy");
  for (const auto& [key, state] : std::exchange(thread->table(), {})) state->destroy();
}

WorkspaceScope Workspaces::scope_out(Stream stream) { return {registry_->mine(), nullptr, stream}; }

std::optional<Workspace> Workspaces::current() const {
  const auto thread = registry_->mine();
  const auto lock = thread->lock();
  auto state = thread->current().workspace;
  return state ? std::optional(Workspace(thread, std::move(state))) : std::nullopt;
}

bool Workspaces::any_open() const { return std::ranges::any_of(list(), &Workspace::is_open); }

std::optional<std::string> Workspaces::workspace_of(const Array& array) {
  const Cycle* cycle = Cycle::of(array);
  return cycle != nullptr ? std::optional(cycle->workspace().name) : std::nullopt;
}

Array Workspaces::allocate(DType dtype, const Shape& shape, const ArrayOptions& options) {
  const auto thread = registry_->mine();
  const auto lock = thread->lock();
  return thread->allocate(thread->current(), dtype, shape, options);
}

void Workspaces::set_default_config(const WorkspaceConfig& config) {
  registry_->set_default_config(config);
}

void Workspaces::set_debug(WorkspaceDebug debug) { registry_->set_debug(debug); }

}  // namespace repliq
