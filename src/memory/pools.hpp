#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "device/backend.hpp"
#include "memory/allocator.hpp"
#include "memory/shared_arena.hpp"

namespace repliq::detail {

/// All of a rank's allocators.
class Pools {
 public:
  /// Without an arena, host replicas lie in private memory.
  Pools(std::shared_ptr<Backend> backend, std::shared_ptr<SharedArena> arena, std::size_t limit);

  Backend& backend() const noexcept { return *backend_; }
  const std::shared_ptr<Backend>& shared_backend() const noexcept { return backend_; }
  SharedArena* arena() const noexcept { return arena_.get(); }

  /// Throws unless `device` is `Device{}` or one of the backend's.
  Allocator& on(Device device) const;
  Allocator& pinned() const noexcept { return *pinned_; }
  Allocator& host_replicas() const noexcept { return *host_replicas_; }
  Allocator& replicas(Device device) const {
    return device.is_host() ? host_replicas() : on(device);
  }

  void purge() const;

 private:
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<SharedArena> arena_;
  std::vector<std::shared_ptr<Allocator>> devices_;
  std::shared_ptr<Allocator> host_;
  std::shared_ptr<Allocator> pinned_;
  std::shared_ptr<Allocator> host_replicas_;
};

}  // namespace repliq::detail
