#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include <repliq/memory.hpp>
#include <repliq/options.hpp>

#include "core/settings.hpp"
#include "device/backend.hpp"
#include "memory/bandwidth_meter.hpp"
#include "memory/caching_allocator.hpp"
#include "memory/forked_children.hpp"
#include "memory/lingering.hpp"
#include "memory/pinned_arenas.hpp"
#include "memory/shared_arena.hpp"

namespace repliq::detail {

/// All of a rank's allocators, and what it takes to work on their memory.
class Pools {
 public:
  /// Without an arena, host replicas lie in private memory, which is pinned on a rank with GPUs.
  Pools(std::shared_ptr<Backend> backend, std::shared_ptr<SharedArena> arena,
        const Settings& settings, Log log);

  Backend& backend() const noexcept { return *backend_; }
  const std::shared_ptr<Backend>& shared_backend() const noexcept { return backend_; }
  /// The one that works on a device's memory. A rank with GPUs has host memory too.
  Backend& backend_of(Device device) const {
    return place_of(device) < backend_->devices().size() ? *backend_ : *host_backend_;
  }
  /// On a stream of `device` or, if that is the host, of the thread's current GPU if it has one.
  Event record(Device device, Stream stream) const {
    const bool on_host = place_of(device) == backend_->devices().size();
    return backend_->record({on_host ? backend_->current_device() : device, stream});
  }
  SharedArena* arena() const noexcept { return arena_.get(); }
  /// Null without an arena, and on a rank with GPUs, whose children can read no replica.
  ForkedChildren* children() const noexcept { return children_.get(); }
  PinnedArenas& pinned_arenas() const noexcept { return *pinned_arenas_; }
  /// The address at which this rank's kernels can use some bytes of a host replica.
  Bytes pin(Bytes replica) const {
    return {pinned_arenas_->pin(*backend_, replica), replica.size()};
  }
  /// Loans of other ranks' memory, which a GPU may still be reading after their packs have gone.
  Lingering& loans() const noexcept { return *loans_; }

  /// Places are the rank's devices and then, if those are GPUs, the host.
  std::size_t places() const noexcept {
    return backend_->devices().size() + (backend_->is_host() ? 0 : 1);
  }
  /// Throws unless `device` is `Device{}` or one of the backend's.
  std::size_t place_of(Device device) const {
    return device == Device{} && !backend_->is_host() ? places() - 1 : backend_->index_of(device);
  }

  CachingAllocator& on(Device device, MemoryKind kind = MemoryKind::device) const;
  CachingAllocator& pinned() const noexcept { return *allocators_[places()]; }
  CachingAllocator& host_replicas() const noexcept { return *allocators_[places() + 1]; }
  CachingAllocator& replicas(Device device) const {
    return device.is_host() ? host_replicas() : on(device);
  }

  /// Counts a GPU replica that has been freed.
  void note_freed(Device gpu, std::size_t bytes) noexcept { freed_bytes_[gpu.index()] += bytes; }
  /// At the end of an update: gives such memory back to the driver, but for one bucket on each GPU.
  /// It takes no more from a cache than replicas have put there.
  void give_back_freed();

  void reclaim() const;
  Reclaimers& reclaimers() const noexcept { return *reclaimers_; }
  BandwidthMeter& meter() noexcept { return meter_; }
  const Log& log() const noexcept { return log_; }

 private:
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Backend> host_backend_;
  std::shared_ptr<SharedArena> arena_;
  std::shared_ptr<ForkedChildren> children_;
  std::shared_ptr<PinnedArenas> pinned_arenas_ = std::make_shared<PinnedArenas>();
  std::shared_ptr<Lingering> loans_ = std::make_shared<Lingering>();
  std::vector<std::atomic<std::size_t>> freed_bytes_;
  std::size_t kept_on_gpus_;
  Log log_;
  BandwidthMeter meter_;
  std::shared_ptr<Reclaimers> reclaimers_ = std::make_shared<Reclaimers>();
  /// One for each place, then those of pinned memory and of host replicas.
  std::vector<std::shared_ptr<CachingAllocator>> allocators_;
};

/// Runs `work`, which takes host memory for an update of `bytes`. If that runs out, the error says
/// how much the whole update needs.
template <class Work>
void taking_host_memory(std::size_t bytes, Work work) {
  try {
    work();
  } catch (const OutOfMemory& error) {
    if (bytes == 0 || std::string_view(error.what()).find("the host") == std::string_view::npos)
      throw;
    throw OutOfMemory(fmt::format("{}; the new version needs {} of host memory on this node",
                                  error.what(), format_size(bytes)));
  }
}

}  // namespace repliq::detail
