#include "memory/workspace/registry.hpp"

#include <utility>
#include <vector>

#include "memory/workspace/config.hpp"

namespace repliq::detail {

namespace {

/// Other destructors may still use workspaces, which then go with their registry.
thread_local bool thread_is_ending = false;

}  // namespace

/// Takes a thread out of the registries that it has used, when it ends.
class WorkspaceRegistry::ThreadExit {
 public:
  void add(std::weak_ptr<WorkspaceRegistry> registry) {
    std::erase_if(registries_, [](const auto& known) { return known.expired(); });
    registries_.push_back(std::move(registry));
  }
  ~ThreadExit() {
    thread_is_ending = true;
    for (const auto& known : registries_) {
      const auto registry = known.lock();
      if (!registry) continue;
      std::unique_lock lock(registry->mutex_);
      const auto workspaces = registry->threads_.extract(thread_serial());
      lock.unlock();
    }
  }

 private:
  std::vector<std::weak_ptr<WorkspaceRegistry>> registries_;
};

WorkspaceRegistry::WorkspaceRegistry(std::shared_ptr<Pools> pools, WorkspaceDebug debug)
    : pools_(std::move(pools)), debug_(std::make_shared<std::atomic<WorkspaceDebug>>(debug)) {}

std::shared_ptr<ThreadWorkspaces> WorkspaceRegistry::mine() {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<ThreadWorkspaces>& workspaces = threads_[thread_serial()];
  if (!workspaces) {
    thread_local ThreadExit at_exit;
    if (!thread_is_ending) at_exit.add(weak_from_this());
    workspaces = std::make_shared<ThreadWorkspaces>(pools_, debug_);
    pools_->reclaimers().add(workspaces);
  }
  return workspaces;
}

WorkspaceConfig WorkspaceRegistry::default_config() const {
  const std::lock_guard lock(mutex_);
  return default_config_;
}

void WorkspaceRegistry::set_default_config(const WorkspaceConfig& config) {
  check_config(config);
  const std::lock_guard lock(mutex_);
  default_config_ = config;
}

}  // namespace repliq::detail
