#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include <repliq/options.hpp>

#include "memory/workspace/region.hpp"

namespace repliq::detail {

/// One workspace: its cycles, and a region for each kind of memory. Not thread-safe.
class WorkspaceState {
 public:
  WorkspaceState(std::shared_ptr<Pools> pools, std::string_view name, Device device,
                 WorkspaceConfig config);

  const WorkspaceIdentity& identity() const noexcept { return *identity_; }
  const WorkspaceConfig& config() const noexcept { return config_; }
  bool is_open() const noexcept { return scopes_ > 0; }
  bool holds(const Array& array) const;
  Queue queue() const noexcept { return {identity_->device, stream_}; }
  /// Throws unless is_open() is `open`, and names the `action` that needs that.
  void require_open(bool open, std::string_view action) const;

  /// Counts a scope. The first begins a cycle, and the last to leave ends it.
  void enter(Stream stream, WorkspaceDebug debug);
  void leave() noexcept;

  Bump& bump() noexcept { return main_->bump(); }
  std::byte* allocate(std::size_t bytes) { return main_->allocate(bytes); }
  Array allocate(DType dtype, const Shape& shape, ArrayOptions options);
  void set_enabled(bool enabled);

  void resize();
  WorkspaceStats stats(MemoryKind kind) const;
  /// Gives back buffers that hold nothing live.
  void purge() noexcept;
  /// Frees everything for good.
  void destroy() noexcept;

 private:
  void require_alive() const;
  bool uses_mirror(MemoryKind kind) const noexcept;
  void end_cycle(Region& region) noexcept;

  std::shared_ptr<Pools> pools_;
  std::shared_ptr<WorkspaceIdentity> identity_;
  WorkspaceConfig config_;
  /// Empty once destroyed.
  std::optional<Region> main_;
  /// A GPU's pinned memory, from its first use.
  std::optional<Region> mirror_;

  std::uint64_t cycles_ = 0;
  std::size_t scopes_ = 0;
  Stream stream_;
  WorkspaceDebug debug_ = WorkspaceDebug::off;
  bool enabled_ = true;
};

}  // namespace repliq::detail
