#include <utility>

#include <repliq/workspace.hpp>

#include "memory/workspace/thread_workspaces.hpp"

namespace repliq {
namespace {

/// Sends every request down the slow path, and so is never written.
detail::Bump no_buffer;

}  // namespace

WorkspaceScope::WorkspaceScope(std::shared_ptr<detail::ThreadWorkspaces> thread,
                               std::shared_ptr<detail::WorkspaceState> workspace, Stream stream)
    : thread_(std::move(thread)), bump_(&no_buffer) {
  const auto lock = thread_->lock(workspace.get());
  detail::WorkspaceState* opened = workspace.get();
  frame_ = thread_->push(std::move(workspace), stream);
  if (opened != nullptr) bump_ = &opened->bump();
}

WorkspaceScope::WorkspaceScope(WorkspaceScope&& other) noexcept
    : thread_(std::move(other.thread_)),
      frame_(other.frame_),
      bump_(std::exchange(other.bump_, &no_buffer)) {}

WorkspaceScope::~WorkspaceScope() {
  if (thread_) thread_->pop(frame_);
}

detail::ThreadWorkspaces& WorkspaceScope::thread() const {
  if (!thread_) detail::reject("this workspace scope has closed");
  return *thread_;
}

Array WorkspaceScope::allocate(DType dtype, const Shape& shape, const ArrayOptions& options) const {
  const auto lock = thread().lock();
  return thread_->allocate(thread_->destination(frame_), dtype, shape, options);
}

void* WorkspaceScope::allocate_slowly(std::size_t bytes) const {
  const auto lock = thread().lock();
  const auto& workspace = thread_->destination(frame_).workspace;
  if (!workspace) detail::reject("raw memory needs a workspace, and this scope has none");
  return workspace->allocate(bytes);
}

void WorkspaceScope::close() {
  if (!thread_) return;
  if (const auto lock = thread_->lock(); !thread_->is_innermost(frame_)) {
    detail::reject("cannot close a workspace scope while one inside it is open");
  }
  const WorkspaceScope closing(std::move(*this));
}

Workspace::Workspace(std::shared_ptr<detail::ThreadWorkspaces> thread,
                     std::shared_ptr<detail::WorkspaceState> state)
    : thread_(std::move(thread)), state_(std::move(state)) {}

const std::string& Workspace::name() const noexcept { return state_->identity().name; }
Device Workspace::device() const noexcept { return state_->identity().device; }
const WorkspaceConfig& Workspace::config() const noexcept { return state_->config(); }
WorkspaceScope Workspace::open(Stream stream) const { return {thread_, state_, stream}; }

WorkspaceScope Workspace::borrow() const {
  const auto lock = thread_->lock(state_.get());
  state_->require_open(true, "borrow");
  return open(state_->queue().stream);
}

bool Workspace::is_open() const {
  const auto lock = thread_->lock(state_.get());
  return state_->is_open();
}

bool Workspace::is_current() const {
  const auto lock = thread_->lock(state_.get());
  return thread_->current().workspace == state_;
}

void Workspace::set_enabled(bool enabled) const {
  const auto lock = thread_->lock(state_.get());
  state_->set_enabled(enabled);
}

void Workspace::resize() const {
  const auto lock = thread_->lock(state_.get());
  state_->resize();
}

WorkspaceStats Workspace::stats(MemoryKind kind) const {
  const auto lock = thread_->lock(state_.get());
  return state_->stats(kind);
}

}  // namespace repliq
