#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <repliq/context.hpp>
#include <repliq/error.hpp>
#include <repliq/workspaces.hpp>

namespace repliq {

/// Scopes that close in the reverse order of their opening.
class [[nodiscard]] WorkspaceScopes {
 public:
  WorkspaceScopes(WorkspaceScopes&&) = default;
  ~WorkspaceScopes() {
    while (!scopes_.empty()) scopes_.pop_back();
  }

 private:
  template <class Role>
  friend class WorkspaceManager;
  WorkspaceScopes() = default;

  std::vector<WorkspaceScope> scopes_;
};

struct LocationCheck {
  /// Whether an array in the wrong workspace is moved, instead of being an error.
  bool move = false;
  /// Whether a detached array is an error, where the role has a workspace.
  bool require_attached = false;
};

/// Lets code ask for memory by what it is for, and its caller decide where that lies.
///
/// `Role` is an enum, which errors name by `to_string(role)` if there is one. Each role is scoped
/// out, so that its arrays are detached, or has a workspace, which roles may share. The manager is
/// for one thread at a time, while the context lives.
template <class Role>
class WorkspaceManager {
  static_assert(std::is_enum_v<Role>, "roles are the values of an enum");

 public:
  explicit WorkspaceManager(const Context& context, Stream stream = {})
      : workspaces_(&context.workspaces()), stream_(stream) {}

  void set(Role role, const std::string& name, const WorkspaceConfig& config = {}) {
    roles_[role] = {name, config};
  }
  /// These two do not undo scope_out.
  void set_name(Role role, const std::string& name) { roles_[role].name = name; }
  void set_config(Role role, const WorkspaceConfig& config) { roles_[role].config = config; }
  void scope_out(Role role) { roles_[role] = {.scoped_out = true}; }
  /// For every role that has not been set.
  void set_default(const std::string& name, const WorkspaceConfig& config = {}) {
    others_ = {name, config};
  }
  void scope_out_by_default() { others_ = {.scoped_out = true}; }
  /// Arrays in the workspace of that name are never moved, and lie right for any role.
  void exempt(std::string name) { exempt_.insert(std::move(name)); }

  std::optional<std::string> name(Role role) const { return entry(role).name; }
  std::optional<WorkspaceConfig> config(Role role) const { return entry(role).config; }
  bool is_scoped_out(Role role) const { return entry(role).scoped_out; }
  bool is_configured(Role role) const {
    return is_scoped_out(role) || (entry(role).name && entry(role).config);
  }
  /// Arrays that are kept by name between calls, such as a library's scratch memory.
  std::map<std::string, Array>& helpers() noexcept { return helpers_; }

  // The rest throw for a role that is not configured.

  [[nodiscard]] WorkspaceScope open(Role role) const {
    const Entry& chosen = configured(role);
    return chosen.scoped_out ? workspaces_->scope_out(stream_)
                             : workspaces_->open(*chosen.name, *chosen.config, stream_);
  }
  /// If one fails, those before it close again.
  WorkspaceScopes open(std::initializer_list<Role> roles) const {
    WorkspaceScopes scopes;
    for (const Role role : roles) scopes.scopes_.push_back(open(role));
    return scopes;
  }
  [[nodiscard]] WorkspaceScope borrow(Role role) const {
    require_open(role);
    return is_scoped_out(role) ? workspaces_->scope_out(stream_) : find(role)->borrow();
  }

  /// A role that is scoped out is always open, and passes each of the checks.
  bool is_open(Role role) const {
    const std::optional<Workspace> workspace = find(role);
    return workspace ? workspace->is_open() : is_scoped_out(role);
  }
  void require_open(Role role) const {
    if (!is_open(role)) refuse(role, "is not open");
  }
  void require_closed(Role role) const {
    if (!is_scoped_out(role) && is_open(role)) refuse(role, "is open");
  }
  void require_current(Role role) const {
    require_open(role);
    if (!is_scoped_out(role) && !find(role)->is_current()) refuse(role, "is not current");
  }

  // New arrays where the role says, which must be open.

  Array allocate(Role role, DType dtype, const Shape& shape,
                 const ArrayOptions& options = {}) const {
    return borrow(role).allocate(dtype, shape, options);
  }
  Array clone(Role role, const Array& source, std::optional<Order> order = {}) const {
    const WorkspaceScope scope = borrow(role);
    return workspaces_->clone(source, order);
  }
  /// Returns `source` if it has that dtype and is detached or there already, unless `always_copy`.
  Array convert(Role role, const Array& source, DType dtype, bool always_copy = false) const {
    const WorkspaceScope scope = borrow(role);
    const std::optional<std::string> lies_in = location(source);
    const bool suits = source.dtype() == dtype && (!lies_in || lies_in == wanted(role));
    return suits && !always_copy ? source : workspaces_->convert(source, dtype);
  }

  /// Moves an array that is in some workspace to where the role says, which must be open.
  Array leverage_to(Role role, const Array& array) const {
    const std::optional<std::string> lies_in = location(array);
    if (!lies_in || exempt_.contains(*lies_in)) return array;
    require_open(role);
    return is_scoped_out(role) ? workspaces_->detach(array)
                               : workspaces_->leverage_to(*entry(role).name, array);
  }
  /// Returns the array if it lies where the role says. Otherwise moves it, or throws.
  Array validate(Role role, const Array& array, const LocationCheck& check = {}) const {
    const std::optional<std::string> lies_in = location(array);
    if (lies_in == wanted(role) || (lies_in && exempt_.contains(*lies_in))) return array;
    if (lies_in && check.move) return leverage_to(role, array);
    if (lies_in) refuse(role, "got an array that lies in workspace \"" + *lies_in + "\"");
    if (check.require_attached) refuse(role, "got a detached array");
    return array;
  }

 private:
  struct Entry {
    std::optional<std::string> name{};
    std::optional<WorkspaceConfig> config{};
    bool scoped_out = false;
  };

  const Entry& entry(Role role) const {
    const auto found = roles_.find(role);
    return found != roles_.end() ? found->second : others_;
  }
  const Entry& configured(Role role) const {
    if (!is_configured(role)) refuse(role, "has no configuration; set one, or scope it out");
    return entry(role);
  }
  std::optional<std::string> wanted(Role role) const {
    return configured(role).scoped_out ? std::nullopt : entry(role).name;
  }
  std::optional<Workspace> find(Role role) const {
    const std::optional<std::string> name = wanted(role);
    return name ? workspaces_->find(*name) : std::nullopt;
  }
  static std::optional<std::string> location(const Array& array) {
    array.require_valid();
    return Workspaces::workspace_of(array);
  }

  [[noreturn]] void refuse(Role role, const std::string& fault) const {
    std::string message = "role ";
    if constexpr (requires { to_string(role); }) {
      message += to_string(role);
    } else {
      message += std::to_string(static_cast<long long>(role));
    }
    if (entry(role).name) message += " (workspace \"" + *entry(role).name + "\")";
    throw Error(ErrorCode::invalid_argument, message + " " + fault);
  }

  Workspaces* workspaces_;
  Stream stream_;
  std::map<Role, Entry> roles_;
  Entry others_;
  std::set<std::string> exempt_;
  std::map<std::string, Array> helpers_;
};

}  // namespace repliq
