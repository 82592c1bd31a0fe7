#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "core/array_access.hpp"
#include "core/fail.hpp"
#include "memory/storage.hpp"

namespace repliq::detail {

/// What a workspace's arrays know of it, on any thread, even after it has gone.
struct WorkspaceIdentity {
  const std::string name;
  const Device device;
  /// The number of the open cycle, or 0.
  std::atomic<std::uint64_t> open_cycle = 0;
};

/// The storage of all that one cycle allocates of one kind of memory. It owns none of it.
class Cycle final : public Storage, public Expiry {
 public:
  Cycle(std::shared_ptr<const WorkspaceIdentity> workspace, std::uint64_t number, Stream stream,
        bool pinned)
      : workspace_(std::move(workspace)),
        number_(number),
        queue_({workspace_->device, stream}),
        pinned_(pinned) {}

  /// Null for a detached array.
  static const Cycle* of(const Array& array) {
    return dynamic_cast<const Cycle*>(ArrayAccess::storage(array).get());
  }
  const WorkspaceIdentity& workspace() const noexcept { return *workspace_; }

  /// Invalidates its arrays, and returns the work that may still use them on other streams.
  std::vector<Event> expire() noexcept {
    mark_expired();
    return holds_.take();
  }

  void hold_until(Event event) noexcept override { holds_.add(std::move(event)); }
  std::optional<Queue> home() const noexcept override {
    if (workspace_->device.is_host() || workspace_->open_cycle != number_) return std::nullopt;
    return queue_.get();
  }
  /// The cycle's owner calls this before others may ask for it.
  void close(Event closed) noexcept {
    if (closed) closed_ = std::move(closed);
  }
  Event left_home() const noexcept override { return closed_; }
  bool pinned() const noexcept override { return pinned_; }
  std::string cause() const override {
    const std::uint64_t now = workspace_->open_cycle;
    return fmt::format("is from cycle {} of workspace {}, which is {}; detach an array to keep it",
                       number_, quote(workspace_->name),
                       now == 0 ? "closed" : fmt::format("now in cycle {}", now));
  }

 private:
  std::shared_ptr<const WorkspaceIdentity> workspace_;
  std::uint64_t number_;
  ThreadQueue queue_;
  bool pinned_;
  Holds holds_;
  Event closed_;
};

}  // namespace repliq::detail
