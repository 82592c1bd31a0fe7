#include "memory/array_copy.hpp"

#include <cstring>

#include "core/array_access.hpp"
#include "core/fail.hpp"
#include "device/host/kernels.hpp"

namespace repliq::detail {

void require_local(const Backend& backend, const Array& array) {
  if (!array) reject("no array was given");
  if (array.device() != Device{}) backend.index_of(array.device());
}

void pack_values(Backend& backend, std::byte* target, const Array& source, Queue queue) {
  if (queue.device.is_host()) {
    gather_bytes(target, bytes_of(source), byte_layout(source));
  } else if (source.contiguous()) {
    backend.copy(target, queue.device, {bytes_of(source), source.bytes()}, queue.device, queue);
  } else {
    backend.gather({target, source.bytes()}, bytes_of(source), byte_layout(source), queue);
  }
}

void upload_values(Pools& pools, Uploader& uploader, std::byte* target, const Array& source) {
  const std::byte* values = bytes_of(source);
  Block packed;
  if (!source.contiguous()) {
    packed = pools.on(Device{}).allocate(source.bytes());
    gather_bytes(packed.data(), values, byte_layout(source));
    values = packed.data();
  }
  uploader.upload({target, source.bytes()}, [values](std::size_t offset, Bytes out) {
    std::memcpy(out.data(), values + offset, out.size());
  });
}

}  // namespace repliq::detail
