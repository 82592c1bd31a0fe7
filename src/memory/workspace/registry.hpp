#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "memory/workspace/thread_workspaces.hpp"

namespace repliq::detail {

/// A context's workspaces, by thread. Each thread's go when the thread or this does. Thread-safe.
class WorkspaceRegistry : public std::enable_shared_from_this<WorkspaceRegistry> {
 public:
  WorkspaceRegistry(std::shared_ptr<Pools> pools, WorkspaceDebug debug);

  /// Those of the calling thread.
  std::shared_ptr<ThreadWorkspaces> mine();

  WorkspaceConfig default_config() const;
  void set_default_config(const WorkspaceConfig& config);
  void set_debug(WorkspaceDebug debug) { *debug_ = debug; }

 private:
  class ThreadExit;

  std::shared_ptr<Pools> pools_;
  std::shared_ptr<std::atomic<WorkspaceDebug>> debug_;
  mutable std::mutex mutex_;
  WorkspaceConfig default_config_;
  std::map<std::uint64_t, std::shared_ptr<ThreadWorkspaces>> threads_;
};

}  // namespace repliq::detail
