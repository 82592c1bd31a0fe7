#include "memory/staging.hpp"

#include <algorithm>
#include <utility>

#include "device/host/kernels.hpp"

namespace repliq::detail {

ConstBytes PinnedSlot::download(ConstBytes source, Queue queue, std::size_t offset) {
  if (!block_) return source;
  copy(block_.data() + offset, Device{}, source, queue.device, queue);
  return bytes().subspan(offset, source.size());
}

void PinnedSlot::upload(Bytes target, Queue queue, std::size_t offset) {
  if (block_) copy(target.data(), queue.device, bytes().subspan(offset, target.size()), {}, queue);
}

void PinnedSlot::copy(std::byte* target, Device to, ConstBytes source, Device from, Queue queue) {
  if (queue.device.is_host()) return copy_bytes(target, source);
  // One event must cover all the copies.
  if (std::exchange(last_queue_, queue) != queue && !idle()) backend_->order_after(queue, busy_);
  busy_ = never();  // Stays so if anything below throws.
  backend_->copy(target, to, source, from, queue);
  busy_ = backend_->record(queue);
}

Uploader::Uploader(Pools& pools, Device device)
    : pools_(pools), queue_(pools.backend().queue(device, Lane::upload)) {}

Uploader::~Uploader() {
  if (!slots_[0] && !slots_[1]) return;
  const Event drained = record_or_never(pools_.backend(), queue_);
  for (Block& slot : slots_) slot.hold_until(drained);
}

void Uploader::upload(Bytes target, const Reader& read) {
  for (std::size_t at = 0; at < target.size(); at += staging_bytes) {
    const Bytes room = next_room(std::min(staging_bytes, target.size() - at));
    read(at, room);
    pools_.backend().copy(target.data() + at, queue_.device, room, Device{}, queue_);
  }
}

Bytes Uploader::next_room(std::size_t bytes) {
  if (slots_[0] && used_ + bytes > staging_bytes) {
    Event drained = pools_.backend().record(queue_);
    wait(other_slot_drained_);
    other_slot_drained_ = std::move(drained);
    std::swap(slots_[0], slots_[1]);
    used_ = 0;
  }
  if (!slots_[0]) slots_[0] = pools_.pinned().allocate(staging_bytes);
  const Bytes room = slots_[0].bytes().subspan(used_, bytes);
  used_ += round_up(bytes, block_alignment);
  return room;
}

void download(Pools& pools, ConstBytes source, Device device,
              const std::function<void(ConstBytes)>& consume) {
  const Queue queue = pools.backend().queue(device, Lane::download);
  const std::size_t parts = ceil_div(source.size(), staging_bytes);
  const auto part = [&](std::size_t index) {
    const ConstBytes rest = source.subspan(index * staging_bytes);
    return rest.first(std::min(staging_bytes, rest.size()));
  };

  std::array<PinnedSlot, 2> slots;
  for (std::size_t index = 0; index <= parts; ++index) {
    if (index < parts) {
      if (index < 2) slots[index] = PinnedSlot(pools, part(index).size());
      slots[index % 2].download(part(index), queue);
    }
    if (index > 0) {
      const PinnedSlot& slot = slots[(index - 1) % 2];
      slot.wait_until_idle();
      consume(slot.bytes().first(part(index - 1).size()));
    }
  }
}

}  // namespace repliq::detail
