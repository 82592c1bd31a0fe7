#include "memory/workspace/thread_workspaces.hpp"

#include <algorithm>

#include "core/backoff.hpp"
#include "memory/new_array.hpp"

namespace repliq::detail {

ThreadWorkspaces::ThreadWorkspaces(std::shared_ptr<Pools> pools, Debug debug)
    : pools_(std::move(pools)), debug_(std::move(debug)) {}

ThreadWorkspaces::Lock ThreadWorkspaces::lock(const WorkspaceState* workspace) {
  if (owner_ != thread_serial()) {
    reject("{} belongs to another thread",
           workspace ? "workspace " + quote(workspace->identity().name) : "this workspace scope");
  }
  return Lock(mutex_);
}

std::shared_ptr<WorkspaceState> ThreadWorkspaces::find(Device device, std::string_view name) const {
  const auto found = table_.find({device.index(), std::string(name)});
  return found != table_.end() ? found->second : nullptr;
}

std::uint64_t ThreadWorkspaces::push(std::shared_ptr<WorkspaceState> workspace, Stream stream) {
  if (frames_.size() == frames_.capacity()) frames_.reserve(2 * frames_.size() + 8);
  if (workspace) workspace->enter(stream, *debug_);
  const Queue queue =
      workspace ? workspace->queue() : Queue{pools_->backend().current_device(), stream};
  frames_.push_back({++scopes_opened_, {std::move(workspace), queue}});
  return scopes_opened_;
}

void ThreadWorkspaces::pop(std::uint64_t scope) noexcept {
  const Lock lock(mutex_);
  const auto frame = std::ranges::find(frames_, scope, &Frame::scope);
  if (frame->destination.workspace) frame->destination.workspace->leave();
  frames_.erase(frame);
}

const Destination& ThreadWorkspaces::destination(std::uint64_t scope) const {
  return std::ranges::find(frames_, scope, &Frame::scope)->destination;
}

Destination ThreadWorkspaces::current() const {
  if (frames_.empty()) return {nullptr, {pools_->backend().current_device()}};
  return frames_.back().destination;
}

std::shared_ptr<WorkspaceState> ThreadWorkspaces::enclosing(Device device) const {
  if (frames_.empty() || !frames_.back().destination.workspace) return nullptr;
  auto frame = std::ranges::find_if(frames_, [&](const Frame& each) {
    return each.destination.workspace == frames_.back().destination.workspace;
  });
  while (frame != frames_.begin()) {
    const auto& [workspace, queue] = (--frame)->destination;
    if (!workspace || queue.device == device) return workspace;
  }
  return nullptr;
}

Array ThreadWorkspaces::allocate(const Destination& where, DType dtype, const Shape& shape,
                                 const ArrayOptions& options) const {
  return where.workspace ? where.workspace->allocate(dtype, shape, options)
                         : allocate_array(*pools_, dtype, shape, where.queue, options);
}

void ThreadWorkspaces::purge() {
  // The owner may be out of memory too, and waiting for our own lock.
  Lock lock(mutex_, std::defer_lock);
  for (const Clock::time_point start = Clock::now(); !lock.try_lock();
       back_off(Clock::now() - start)) {
    if (Clock::now() - start > std::chrono::milliseconds(100)) return;
  }
  for (const auto& [key, workspace] : table_) workspace->purge();
}

}  // namespace repliq::detail
