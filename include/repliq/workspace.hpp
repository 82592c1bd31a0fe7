#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include <repliq/array.hpp>
#include <repliq/export.hpp>
#include <repliq/memory.hpp>
#include <repliq/workspace_config.hpp>

namespace repliq {

namespace detail {
class ThreadWorkspaces;
class WorkspaceState;

/// The free part of a buffer. Both ends are aligned.
struct Bump {
  std::byte* next = nullptr;
  std::byte* end = nullptr;
  std::size_t alignment = 1;
  std::thread::id owner{};
};
}  // namespace detail

struct WorkspaceStats {
  /// The size of the buffer, for one cycle.
  std::size_t capacity_bytes = 0;
  /// What the open cycle has taken from it, and in blocks of their own.
  std::size_t used_bytes = 0;
  std::size_t spilled_bytes = 0;
  /// What the last cycle asked for, and the largest.
  std::size_t last_cycle_bytes = 0;
  std::size_t peak_cycle_bytes = 0;
  /// All the memory that it has now, which is none after a purge.
  std::size_t reserved_bytes = 0;
  /// Cycles that have closed.
  std::uint64_t cycles = 0;
};

/// Makes a workspace, or none, the thread's current one until it closes. A cycle ends with the
/// last scope of its workspace, and then its arrays are invalid.
class REPLIQ_API WorkspaceScope {
 public:
  WorkspaceScope(WorkspaceScope&& other) noexcept;
  WorkspaceScope& operator=(WorkspaceScope&&) = delete;
  ~WorkspaceScope();

  /// A writable array in this scope's workspace. On a GPU it is ready for the scope's stream.
  Array allocate(DType dtype, const Shape& shape, const ArrayOptions& options = {}) const;
  /// Raw memory, of which no late use can be detected. Null for none.
  void* allocate(std::size_t bytes) const {
    detail::Bump& bump = *bump_;
    if (bump.owner != std::this_thread::get_id() ||
        bytes - 1 >= static_cast<std::size_t>(bump.end - bump.next)) [[unlikely]] {
      return allocate_slowly(bytes);
    }
    return std::exchange(bump.next, bump.next + ((bytes + bump.alignment - 1) & -bump.alignment));
  }

  /// Closes it early. Throws while a scope inside it is open.
  void close();

 private:
  friend class Workspace;
  friend class Workspaces;
  WorkspaceScope(std::shared_ptr<detail::ThreadWorkspaces> thread,
                 std::shared_ptr<detail::WorkspaceState> workspace, Stream stream);
  void* allocate_slowly(std::size_t bytes) const;
  detail::ThreadWorkspaces& thread() const;

  std::shared_ptr<detail::ThreadWorkspaces> thread_;
  std::uint64_t frame_ = 0;
  detail::Bump* bump_;
};

/// A handle to a named buffer that one thread allocates from, on one device, and that is freed all
/// at once and used again. Only that thread may use it, but any thread may use its arrays.
class REPLIQ_API Workspace {
 public:
  const std::string& name() const noexcept;
  Device device() const noexcept;
  const WorkspaceConfig& config() const noexcept;

  /// Begins a cycle, whose GPU work goes on `stream` and follows that of the cycle before. The
  /// stream must outlive the scope. If a cycle is open already, on that stream, it carries on.
  [[nodiscard]] WorkspaceScope open(Stream stream = {}) const;
  /// Makes it current again within its open cycle. Throws if there is none.
  [[nodiscard]] WorkspaceScope borrow() const;
  bool is_open() const;
  bool is_current() const;

  /// While off, requests get blocks of their own, and teach it nothing. It ends with the cycle.
  void set_enabled(bool enabled) const;
  /// Sizes the buffer now from the cycles so far, if the policies allow. It must be closed.
  void resize() const;
  /// Of the device's memory, or of a GPU workspace's pinned memory.
  WorkspaceStats stats(MemoryKind kind = MemoryKind::device) const;

 private:
  friend class Workspaces;
  Workspace(std::shared_ptr<detail::ThreadWorkspaces> thread,
            std::shared_ptr<detail::WorkspaceState> state);

  std::shared_ptr<detail::ThreadWorkspaces> thread_;
  std::shared_ptr<detail::WorkspaceState> state_;
};

}  // namespace repliq
