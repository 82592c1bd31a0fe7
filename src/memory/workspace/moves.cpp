#include <repliq/workspaces.hpp>

#include "memory/array_copy.hpp"
#include "memory/elementwise.hpp"
#include "memory/new_array.hpp"
#include "memory/workspace/registry.hpp"

namespace repliq {

using namespace detail;

namespace {

/// Copies one valid array to wherever the calling thread's scopes say.
class Mover {
 public:
  Mover(WorkspaceRegistry& registry, const Array& source)
      : thread_(registry.mine()),
        pools_(*thread_->pools()),
        source_(source),
        cycle_(Cycle::of(source)) {
    require_local(pools_.backend(), source);
  }

  ThreadWorkspaces& thread() const { return *thread_; }
  bool attached() const { return cycle_ != nullptr; }
  /// That of its workspace, whose pinned arrays lie on the host.
  Device device() const { return cycle_->workspace().device; }

  Array to_current(DType dtype, Order order) const {
    return copy(thread_->current(), dtype, {.order = order});
  }
  /// Into an open workspace, or out of all if that is null.
  Array out_to(const std::shared_ptr<WorkspaceState>& workspace) const {
    if (workspace && workspace->holds(source_)) return source_;
    const Queue queue =
        workspace ? workspace->queue() : cycle_->home().value_or(Queue{source_.device()});
    const MemoryKind kind = cycle_->pinned()             ? MemoryKind::pinned
                            : source_.device().is_host() ? MemoryKind::host
                                                         : MemoryKind::device;
    return copy({workspace, queue}, source_.dtype(), {.kind = kind, .order = order_of(source_)});
  }

 private:
  Array copy(const Destination& where, DType dtype, const ArrayOptions& options) const {
    Backend& backend = pools_.backend();
    const auto& storage = ArrayAccess::storage(source_);
    const std::optional<Queue> home = storage ? storage->home() : std::nullopt;
    const bool on_one_gpu = !source_.device().is_host() && source_.device() == where.queue.device;
    on_one_gpu ? follow_home(backend, source_, where.queue) : wait(home_work(backend, source_));
    const Stream stream = on_one_gpu || source_.device().is_host() ? where.queue.stream : Stream{};

    Array target = allocate_locked(where, dtype, options);
    if (dtype == source_.dtype() || target.device() == source_.device()) {
      convert_array(pools_, target, source_, stream);
    } else {
      const Array staged = allocate_array(pools_, source_.dtype(), source_.shape(),
                                          {target.device(), where.queue.stream}, {});
      copy_array(pools_, staged, source_, stream);
      convert_array(pools_, target, staged, where.queue.stream);
    }
    // The source's stream may go on to overwrite it.
    if (on_one_gpu && home && *home != where.queue) {
      backend.order_after(*home, backend.record(where.queue));
    }
    return target;
  }

  /// Only for as long as it takes, since a thread that is out of memory may be waiting to purge.
  Array allocate_locked(const Destination& where, DType dtype, const ArrayOptions& options) const {
    const auto lock = thread_->lock();
    return thread_->allocate(where, dtype, source_.shape(), options);
  }

  std::shared_ptr<ThreadWorkspaces> thread_;
  Pools& pools_;
  const Array& source_;
  const Cycle* cycle_;
};

}  // namespace

Array Workspaces::clone(const Array& source, std::optional<Order> order) {
  return Mover(*registry_, source).to_current(source.dtype(), order.value_or(order_of(source)));
}

Array Workspaces::convert(const Array& source, DType dtype) {
  return Mover(*registry_, source).to_current(dtype, order_of(source));
}

Array Workspaces::detach(const Array& array) {
  const Mover mover(*registry_, array);
  return mover.attached() ? mover.out_to(nullptr) : array;
}

Array Workspaces::leverage(const Array& array) {
  const Mover mover(*registry_, array);
  return mover.attached() ? mover.out_to(mover.thread().enclosing(mover.device())) : array;
}

Array Workspaces::leverage_to(std::string_view name, const Array& array) {
  const Mover mover(*registry_, array);
  if (!mover.attached()) return array;
  const auto workspace = mover.thread().find(mover.device(), name);
  if (!workspace) {
    fail(ErrorCode::not_found, "this thread has no workspace {} on {}", quote(name),
         to_string(mover.device()));
  }
  workspace->require_open(true, "leverage an array to");
  return mover.out_to(workspace);
}

Array Workspaces::leverage_or_detach(std::string_view name, const Array& array) {
  const Mover mover(*registry_, array);
  if (!mover.attached()) return array;
  const auto workspace = mover.thread().find(mover.device(), name);
  return mover.out_to(workspace && workspace->is_open() ? workspace : nullptr);
}

Array Workspaces::migrate(const Array& array) {
  const Mover mover(*registry_, array);
  return current() ? mover.to_current(array.dtype(), order_of(array)) : array;
}

Array Workspaces::migrate_or_detach(const Array& array) {
  return current() ? migrate(array) : detach(array);
}

}  // namespace repliq
