#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "memory/workspace/workspace_state.hpp"

namespace repliq::detail {

/// Where new arrays go: into an open workspace or, without one, detached onto a queue's device.
struct Destination {
  std::shared_ptr<WorkspaceState> workspace;
  Queue queue;
};

/// One thread's workspaces in one context, and its stack of scopes.
class ThreadWorkspaces final : public Reclaimable {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;
  using Debug = std::shared_ptr<const std::atomic<WorkspaceDebug>>;
  /// By the index of the device, and name.
  using Table = std::map<std::pair<int, std::string>, std::shared_ptr<WorkspaceState>>;

  ThreadWorkspaces(std::shared_ptr<Pools> pools, Debug debug);

  /// Needed to change the table or use a workspace's memory, as any thread may purge. Throws on any
  /// thread but the owner, and names `workspace` if there is one.
  Lock lock(const WorkspaceState* workspace = nullptr);

  const std::shared_ptr<Pools>& pools() const noexcept { return pools_; }
  Table& table() noexcept { return table_; }
  std::shared_ptr<WorkspaceState> find(Device device, std::string_view name) const;

  /// Opens a scope of `workspace`, or of none, and returns its number.
  std::uint64_t push(std::shared_ptr<WorkspaceState> workspace, Stream stream);
  /// Closes a scope, wherever it is in the stack. Takes the lock itself, on any thread.
  void pop(std::uint64_t scope) noexcept;
  bool is_innermost(std::uint64_t scope) const noexcept { return frames_.back().scope == scope; }
  const Destination& destination(std::uint64_t scope) const;
  Destination current() const;
  /// The nearest workspace on `device` that was current when the current one's cycle began, and so
  /// outlasts that. Null if there is none, or a scope of none comes first.
  std::shared_ptr<WorkspaceState> enclosing(Device device) const;

  Array allocate(const Destination& where, DType dtype, const Shape& shape,
                 const ArrayOptions& options) const;
  void purge() override;

 private:
  struct Frame {
    std::uint64_t scope;
    Destination destination;
  };

  std::shared_ptr<Pools> pools_;
  Debug debug_;
  std::uint64_t owner_ = thread_serial();
  /// Recursive, since the owner's own allocations can purge.
  std::recursive_mutex mutex_;
  Table table_;
  std::vector<Frame> frames_;
  std::uint64_t scopes_opened_ = 0;
};

}  // namespace repliq::detail
