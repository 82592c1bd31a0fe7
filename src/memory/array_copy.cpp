#include "memory/array_copy.hpp"

#include <cstring>
#include <functional>
#include <utility>

#include "core/array_access.hpp"
#include "core/fail.hpp"
#include "device/host/kernels.hpp"
#include "memory/new_array.hpp"

namespace repliq::detail {
namespace {

bool is_pinned(const Array& array) {
  const auto& storage = ArrayAccess::storage(array);
  return storage && storage->pinned() && array.contiguous();
}

Array scratch_for(Pools& pools, const Array& array, Stream stream) {
  return allocate_array(pools, array.dtype(), array.shape(), {array.device(), stream}, {});
}

template <class Copy>
void measure(Pools& pools, Device device, Direction direction, std::size_t bytes, Copy copy) {
  const Clock::time_point start = Clock::now();
  copy();
  pools.meter().add(pools.place_of(device), direction, bytes, Clock::now() - start);
}

void copy_within(Pools& pools, const Array& target, const Array& source, Queue queue) {
  if ((!target.contiguous() && !source.contiguous()) || may_overlap(target, source)) {
    const Array packed = scratch_for(pools, source, queue.stream);
    copy_within(pools, packed, source, queue);
    return copy_within(pools, target, packed, queue);
  }
  Backend& backend = pools.backend_of(queue.device);
  auto* to = static_cast<std::byte*>(target.mutable_data());
  if (!queue.device.is_host()) follow_home(backend, target, queue);
  if (target.contiguous()) {
    pack_values(backend, to, source, queue);
  } else {
    backend.scatter(to, byte_layout(target), {bytes_of(source), source.bytes()}, queue);
  }
  note_use(backend, source, queue);
  note_use(backend, target, queue);
}

/// From the host to a GPU, or the other way, or between GPUs. Arrays on a GPU are contiguous, and
/// so is a target on the host.
void copy_across(Pools& pools, const Array& target, const Array& source, Stream stream) {
  Backend& backend = pools.backend();
  const bool up = source.device().is_host();
  const bool down = target.device().is_host();
  const Queue queue{up ? target.device() : source.device(), stream};
  auto* to = static_cast<std::byte*>(target.mutable_data());
  const ConstBytes values(bytes_of(source), source.bytes());
  follow_home(backend, target, queue);
  wait(backend.record(queue));

  const Direction direction = up     ? Direction::host_to_device
                              : down ? Direction::device_to_host
                                     : Direction::device_to_device;
  measure(pools, queue.device, direction, values.size(), [&] {
    if (up && !is_pinned(source)) {
      Uploader uploader(pools, queue.device);
      // If an upload fails, those before it may still be writing.
      const auto& storage = ArrayAccess::storage(target);
      const auto lease =
          storage ? lease_to_queue(storage, pools.shared_backend(), uploader.queue()) : nullptr;
      upload_values(pools, uploader, to, source);
      wait(backend.record(uploader.queue()));
    } else if (down && !is_pinned(target)) {
      download(pools, values, queue.device, [&](ConstBytes part) {
        copy_bytes(to, part);
        to += part.size();
      });
    } else {
      backend.copy(to, target.device(), values, source.device(), queue);
      wait(backend.record(queue));
    }
  });
}

}  // namespace

void require_local(const Backend& backend, const Array& array) {
  if (!array) reject("no array was given");
  array.require_valid();
  if (array.device() != Device{}) backend.index_of(array.device());
}

void require_value(const Backend& backend, std::string_view name, const Array& value) {
  if (!value) reject("no value was given for array {}", quote(name));
  try {
    require_local(backend, value);
  } catch (const Error& error) {
    fail(error.code(), "cannot set array {}: {}", quote(name), error.what());
  }
}

bool are_tied(const Array& a, const Array& b) {
  return a.data() == b.data() && a.device() == b.device() && a.dtype() == b.dtype() &&
         a.shape() == b.shape() && a.strides() == b.strides();
}

std::pair<const std::byte*, const std::byte*> bounds_of(const Array& array) {
  const ByteLayout layout = byte_layout(array);
  std::pair bounds(bytes_of(array), bytes_of(array) + layout.run_bytes);
  for (const auto [count, stride] : layout.axes) {
    (stride < 0 ? bounds.first : bounds.second) += (count - 1) * stride;
  }
  return bounds;
}

bool may_overlap(const Array& a, const Array& b) {
  const auto [a_begin, a_end] = bounds_of(a);
  const auto [b_begin, b_end] = bounds_of(b);
  return std::less<>()(a_begin, b_end) && std::less<>()(b_begin, a_end);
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

void copy_array(Pools& pools, const Array& target, const Array& source, Stream stream) {
  require_local(pools.backend(), target);
  require_local(pools.backend(), source);
  if (target.dtype() != source.dtype() || target.shape() != source.shape()) {
    reject("cannot copy {} into {}", describe(source), describe(target));
  }
  if (target.mutable_data() == nullptr || source.bytes() == 0) return;
  const Device from = source.device();
  const Device to = target.device();

  if (from.is_host() && to.is_host()) {
    measure(pools, to, Direction::host_to_host, source.bytes(),
            [&] { copy_within(pools, target, source, {to}); });
  } else if (from == to) {
    copy_within(pools, target, source, {to, stream});
  } else if (!from.is_host() && !source.contiguous()) {
    const Array packed = scratch_for(pools, source, stream);
    copy_within(pools, packed, source, {from, stream});
    copy_array(pools, target, packed, stream);
  } else if (!target.contiguous()) {
    const Queue there{to, from.is_host() ? stream : Stream{}};
    const Array packed = scratch_for(pools, target, there.stream);
    copy_across(pools, packed, source, stream);
    copy_within(pools, target, packed, there);
    wait(pools.backend_of(to).record(there));
  } else {
    copy_across(pools, target, source, stream);
  }
}

}  // namespace repliq::detail
