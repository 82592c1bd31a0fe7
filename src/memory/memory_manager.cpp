#include <utility>

#include <repliq/memory.hpp>

#include "core/array_access.hpp"
#include "core/settings.hpp"
#include "memory/array_copy.hpp"
#include "memory/digests.hpp"
#include "memory/elementwise.hpp"
#include "memory/new_array.hpp"
#include "memory/reclaim_schedule.hpp"
#include "memory/sub_tensor_cache.hpp"

namespace repliq {

using namespace detail;

struct MemoryManager::State {
  State(std::shared_ptr<Pools> shared, const Settings& settings)
      : pools(std::move(shared)),
        schedule(settings.reclaim, pools->log(), [this] { pools->reclaim(); }) {
    while (sub_tensors.size() < pools->places()) {
      sub_tensors.push_back(std::make_shared<SubTensorCache>(settings.sub_tensor_cache));
      pools->reclaimers().add(sub_tensors.back());
    }
  }

  std::shared_ptr<Pools> pools;
  std::vector<std::shared_ptr<SubTensorCache>> sub_tensors;
  ReclaimSchedule schedule;
};

MemoryManager::MemoryManager(std::shared_ptr<Pools> pools, const Settings& settings)
    : state_(std::make_unique<State>(std::move(pools), settings)) {}

MemoryManager::~MemoryManager() = default;

Array MemoryManager::allocate(DType dtype, const Shape& shape, Device device, Stream stream,
                              const ArrayOptions& options) {
  return allocate_array(*state_->pools, dtype, shape, {device, stream}, options);
}

void MemoryManager::record_use(const Array& array, Stream stream) {
  const auto& storage = ArrayAccess::storage(array);
  const std::optional<Queue> home = storage ? storage->home() : std::nullopt;
  record_use(array, home ? home->device : array.device(), stream);
}

void MemoryManager::record_use(const Array& array, Device device, Stream stream) {
  require_local(state_->pools->backend(), array);
  const Event used = state_->pools->record(device, stream);
  if (const auto& storage = ArrayAccess::storage(array)) storage->hold_until(used);
}

std::size_t MemoryManager::collect(std::span<const Array> arrays) {
  std::size_t bytes = 0;
  for (const Array& array : arrays) {
    auto* storage = dynamic_cast<BlockStorage*>(ArrayAccess::storage(array).get());
    if (storage != nullptr && ArrayAccess::is_owner(array) && storage->release()) {
      bytes += array.bytes();
    }
  }
  return bytes;
}

void MemoryManager::copy(const Array& target, const Array& source, Stream stream) {
  copy_array(*state_->pools, target, source, stream);
}

Array MemoryManager::clone(const Array& source, Device device, Stream stream) {
  require_local(state_->pools->backend(), source);
  const bool stream_is_on_device = source.device().is_host() || source.device() == device;
  Array result =
      allocate(source.dtype(), source.shape(), device, stream_is_on_device ? stream : Stream{});
  copy(result, source, stream);
  return result;
}

void MemoryManager::convert(const Array& target, const Array& source, Stream stream) {
  convert_array(*state_->pools, target, source, stream);
}

void MemoryManager::fill(const Array& target, double value, Stream stream) {
  fill_array(*state_->pools, target, value, stream);
}

std::vector<std::uint64_t> MemoryManager::digests(std::span<const Array> arrays, Stream stream) {
  for (const Array& array : arrays) require_local(state_->pools->backend(), array);
  return start_digests(*state_->pools, arrays, stream)();
}

std::shared_future<std::vector<std::uint64_t>> MemoryManager::checksums(
    std::span<const Array> arrays, Stream stream, std::size_t threads) {
  for (const Array& array : arrays) require_local(state_->pools->backend(), array);
  return std::async(std::launch::deferred, start_checksums(*state_->pools, arrays, stream,
                                                           std::max<std::size_t>(threads, 1)));
}

SubTensors MemoryManager::sub_tensors(const Array& array, const Dims& kept, Stream stream,
                                      const SubTensorOptions& options) {
  Pools& pools = *state_->pools;
  const SubTensorLayout layout(array, kept, options.keep_unit_dims);
  return state_->sub_tensors[pools.place_of(array.device())]->get(pools, layout,
                                                                  {array.device(), stream});
}

SubTensorCacheStats MemoryManager::sub_tensor_cache_stats(Device device) const {
  return state_->sub_tensors[state_->pools->place_of(device)]->stats();
}

void MemoryManager::purge_sub_tensors() {
  for (const auto& cache : state_->sub_tensors) cache->purge();
}

Allocator MemoryManager::allocator(Device device, MemoryKind kind) const {
  return {state_->pools, state_->pools->on(device, kind), device};
}

MemoryStats MemoryManager::host_replica_stats() const {
  return state_->pools->host_replicas().stats();
}

Bandwidth MemoryManager::bandwidth(Device device, Direction direction) const {
  return state_->pools->meter().read(state_->pools->place_of(device), direction);
}

void MemoryManager::reset_bandwidth() { state_->pools->meter().reset(); }

void MemoryManager::reclaim() { state_->schedule.reclaim_now(); }

bool MemoryManager::reclaim_occasionally() { return state_->schedule.end_loop(); }

std::chrono::nanoseconds MemoryManager::average_loop_time() const {
  return state_->schedule.average_loop_time();
}

ReclaimPolicy MemoryManager::reclaim_policy() const { return state_->schedule.policy(); }

void MemoryManager::set_reclaim_policy(const ReclaimPolicy& policy) {
  state_->schedule.set_policy(policy);
}

void MemoryManager::purge() { state_->pools->reclaimers().purge(); }

}  // namespace repliq
