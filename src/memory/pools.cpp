#include "memory/pools.hpp"

#include <algorithm>
#include <utility>

#include "device/host/host_backend.hpp"

namespace repliq::detail {

Pools::Pools(std::shared_ptr<Backend> backend, std::shared_ptr<SharedArena> arena,
             const Settings& settings, Log log)
    : backend_(std::move(backend)),
      host_backend_(make_host_backend(1)),
      arena_(std::move(arena)),
      freed_bytes_(backend_->is_host() ? 0 : backend_->devices().size()),
      kept_on_gpus_(std::max(settings.bucket_bytes, settings.preallocate)),
      log_(std::move(log)),
      meter_(places()) {
  const auto add = [&](std::string name, std::unique_ptr<Upstream> upstream, bool direct,
                       bool inheritable, Device device = {}) {
    const MemoryLimits limits{settings.memory_limit,
                              device.is_host() ? settings.host_cache_limit : settings.cache_limit,
                              settings.largest_cached_block};
    reclaimers_->add(allocators_.emplace_back(std::make_shared<CachingAllocator>(
        AllocatorSetup{std::move(name), std::move(upstream), limits, direct, reclaimers_, backend_,
                       device, inheritable})));
  };
  const bool direct = settings.allocator == AllocatorMode::direct;
  for (const Device device : backend_->devices()) {
    const bool uncached =
        device.is_host() ? direct : settings.allocator != AllocatorMode::cache_all;
    add(to_string(device), backend_->device_memory(device, uncached), uncached, device.is_host(),
        device);
    allocators_.back()->preallocate(settings.preallocate);
  }
  if (!backend_->is_host()) add("the host", host_backend_->device_memory({}, direct), direct, true);
  add("the host (pinned)", backend_->pinned_memory(direct), direct, backend_->is_host());
  // Other ranks can read nothing but the arena, so there is no direct mode for it.
  add("the host (replicas)",
      arena_ ? arena_->upstream(settings.threads) : backend_->pinned_memory(direct),
      direct && !arena_, !arena_ && backend_->is_host());
  if (arena_ && backend_->is_host())
    reclaimers_->add(children_ = std::make_shared<ForkedChildren>());
  if (arena_) pinned_arenas_->add(arena_);
  reclaimers_->add(pinned_arenas_);
  reclaimers_->add(loans_);
}

CachingAllocator& Pools::on(Device device, MemoryKind kind) const {
  const std::size_t place = place_of(device);
  if (kind == MemoryKind::pinned) return pinned();
  return *allocators_[kind == MemoryKind::host && !device.is_host() ? places() - 1 : place];
}

void Pools::give_back_freed() {
  if (backend_->is_host()) return;
  loans_->purge();
  for (std::size_t gpu = 0; gpu < freed_bytes_.size(); ++gpu) {
    const std::size_t freed = freed_bytes_[gpu].exchange(0);
    if (freed == 0) continue;
    const MemoryStats stats = allocators_[gpu]->stats();
    // What a stream is still using goes back after a later update.
    const std::size_t pending = std::min(freed, stats.pending_bytes);
    freed_bytes_[gpu] += pending;
    const std::size_t others = stats.cached_bytes - std::min(stats.cached_bytes, freed - pending);
    if (stats.cached_bytes > std::max(others, kept_on_gpus_))
      allocators_[gpu]->trim(std::max(others, kept_on_gpus_));
  }
}

void Pools::reclaim() const {
  loans_->purge();
  pinned_arenas_->purge();
  if (children_) children_->purge();
  for (const auto& allocator : allocators_) allocator->reclaim();
}

}  // namespace repliq::detail
