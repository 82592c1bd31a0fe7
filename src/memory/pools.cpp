#include "memory/pools.hpp"

#include <utility>

#include "device/host/pages.hpp"

namespace repliq::detail {

Pools::Pools(std::shared_ptr<Backend> backend, std::shared_ptr<SharedArena> arena,
             std::size_t limit)
    : backend_(std::move(backend)), arena_(std::move(arena)) {
  const auto make = [&](std::string name, std::unique_ptr<Upstream> upstream) {
    return std::make_shared<Allocator>(std::move(name), std::move(upstream), limit);
  };
  for (const Device device : backend_->devices()) {
    devices_.push_back(make(to_string(device), backend_->device_memory(device)));
  }
  host_ = backend_->is_host() ? devices_.front() : make("the host", make_host_pages());
  pinned_ = make("the host (pinned)", backend_->pinned_memory());
  host_replicas_ = make("the host (replicas)", arena_ ? arena_->upstream() : make_host_pages());
}

Allocator& Pools::on(Device device) const {
  return device == Device{} ? *host_ : *devices_[backend_->index_of(device)];
}

void Pools::purge() const {
  for (const auto& allocator : devices_) allocator->purge();
  for (const auto& allocator : {host_, pinned_, host_replicas_}) allocator->purge();
}

}  // namespace repliq::detail
