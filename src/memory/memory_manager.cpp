#include <repliq/memory.hpp>

#include "core/array_access.hpp"
#include "core/fail.hpp"
#include "device/host/kernels.hpp"
#include "memory/array_copy.hpp"
#include "memory/storage.hpp"

namespace repliq {

using namespace detail;

Array MemoryManager::allocate(DType dtype, const Shape& shape, Device device, Stream stream) {
  const std::size_t bytes = byte_size(dtype, shape);
  auto storage = std::make_shared<BlockStorage>(pools_->on(device).allocate(bytes));
  const Bytes memory(storage->data(), bytes);
  return ArrayAccess::make(lease_to_queue(storage, pools_->shared_backend(), {device, stream}),
                           memory, dtype, shape, device, true);
}

void MemoryManager::copy(const Array& target, const Array& source, Stream stream) {
  Backend& backend = pools_->backend();
  require_local(backend, target);
  require_local(backend, source);
  if (target.dtype() != source.dtype() || target.shape() != source.shape()) {
    reject("cannot copy {} into {}", describe(source), describe(target));
  }
  if (!target.contiguous()) reject("cannot copy into a strided {}", describe(target));
  auto* to = static_cast<std::byte*>(target.mutable_data());
  const Device from = source.device();

  if (from.is_host() && !target.device().is_host()) {
    wait(backend.record({target.device(), stream}));
    Uploader uploader(*pools_, target.device());
    upload_values(*pools_, uploader, to, source);
    return wait(backend.record(uploader.queue()));
  }
  const Queue queue{from, stream};
  if (from.is_host() || from == target.device()) {
    pack_values(backend, to, source, queue);
    return wait(from.is_host() ? nullptr : backend.record(queue));
  }

  const Array packed = source.contiguous() ? source : clone(source, from, stream);
  const ConstBytes values(bytes_of(packed), packed.bytes());
  if (!target.device().is_host()) backend.copy(to, target.device(), values, from, queue);
  wait(backend.record(queue));
  if (target.device().is_host()) {
    download(*pools_, values, from, [&](ConstBytes part) {
      copy_bytes(to, part);
      to += part.size();
    });
  }
}

Array MemoryManager::clone(const Array& source, Device device, Stream stream) {
  require_local(pools_->backend(), source);
  const bool stream_is_on_device = source.device().is_host() || source.device() == device;
  Array result =
      allocate(source.dtype(), source.shape(), device, stream_is_on_device ? stream : Stream{});
  copy(result, source, stream);
  return result;
}

MemoryStats MemoryManager::stats(Device device) const { return pools_->on(device).stats(); }

MemoryStats MemoryManager::shared_stats() const { return pools_->host_replicas().stats(); }

void MemoryManager::purge() { pools_->purge(); }

}  // namespace repliq
