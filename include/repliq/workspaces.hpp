#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/export.hpp>
#include <repliq/options.hpp>
#include <repliq/workspace.hpp>

namespace repliq {

namespace detail {
struct LocalState;
class WorkspaceRegistry;
}  // namespace detail

/// A context's workspaces. Each thread has its own, which end with it, and a name means the one on
/// the thread's current device. An array that is in no workspace is called detached.
class REPLIQ_API Workspaces {
 public:
  Workspaces(const Workspaces&) = delete;
  Workspaces& operator=(const Workspaces&) = delete;

  /// Makes the workspace if there is none. Throws if there is one with another configuration.
  Workspace get(std::string_view name, const WorkspaceConfig& config);
  /// The same, whatever its configuration. A new one gets the default.
  Workspace get(std::string_view name);
  std::optional<Workspace> find(std::string_view name) const;
  /// This thread's, on all devices.
  std::vector<Workspace> list() const;
  /// Frees a workspace's memory and its name, if there is one. Throws if it is open.
  void destroy(std::string_view name);
  void destroy_all();

  [[nodiscard]] WorkspaceScope open(std::string_view name, Stream stream = {}) {
    return get(name).open(stream);
  }
  [[nodiscard]] WorkspaceScope open(std::string_view name, const WorkspaceConfig& config,
                                    Stream stream = {}) {
    return get(name, config).open(stream);
  }
  /// No workspace is current until this closes, and new arrays are detached, for `stream`.
  [[nodiscard]] WorkspaceScope scope_out(Stream stream = {});
  std::optional<Workspace> current() const;
  bool any_open() const;
  /// The name of the workspace that the array lies in.
  static std::optional<std::string> workspace_of(const Array& array);

  // New arrays in the current workspace, or detached on the current device if there is none.

  Array allocate(DType dtype, const Shape& shape, const ArrayOptions& options = {});
  /// A copy keeps a column-major order, unless it is given another.
  Array clone(const Array& source, std::optional<Order> order = {});
  Array convert(const Array& source, DType dtype);

  // Moves. Each returns the array itself or a compact copy, in the order of both their streams, and
  // throws if the array is invalid. All but the last two leave a detached array as it is.

  /// Out of all workspaces. The stream of its cycle must outlive the result.
  Array detach(const Array& array);
  /// Into the workspace that encloses the current one, or out of all if there is none.
  Array leverage(const Array& array);
  /// Into that workspace. Throws unless it is open.
  Array leverage_to(std::string_view name, const Array& array);
  Array leverage_or_detach(std::string_view name, const Array& array);
  /// Copies it into the current workspace. Without one it stays, or is detached.
  Array migrate(const Array& array);
  Array migrate_or_detach(const Array& array);

  // These hold for all threads.

  void set_default_config(const WorkspaceConfig& config);
  /// For the cycles that open from now on.
  void set_debug(WorkspaceDebug debug);

 private:
  friend struct detail::LocalState;
  Workspaces(std::shared_ptr<detail::Pools> pools, WorkspaceDebug debug);

  std::shared_ptr<detail::WorkspaceRegistry> registry_;
};

}  // namespace repliq
