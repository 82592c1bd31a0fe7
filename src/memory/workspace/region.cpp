#include "memory/workspace/region.hpp"

#include <algorithm>
#include <utility>

#include "memory/workspace/config.hpp"

namespace repliq::detail {

using Spill = WorkspaceConfig::Spill;

Region::Region(Pools& pools, const WorkspaceConfig& config,
               std::shared_ptr<WorkspaceIdentity> workspace, MemoryKind kind)
    : pools_(pools),
      config_(config),
      workspace_(std::move(workspace)),
      kind_(kind),
      allocator_(pools.on(workspace_->device, kind)),
      slots_(buffer_count(config)),
      slot_(slots_.data()),
      bump_{.alignment = config.alignment, .owner = std::this_thread::get_id()} {
  if (!config.file.empty()) {
    stats_.capacity_bytes = file_.emplace(config).buffer(0).size();
  } else if (config.initial_bytes > 0) {
    stats_.capacity_bytes = capacity_for(config, config.initial_bytes, 0);
  }
}

Region::~Region() { release(); }

void Region::turn_to(std::uint64_t number, Stream stream) noexcept {
  number_ = number;
  stream_ = stream;
  slot_ = &slots_[(number - 1) % slots_.size()];
  expire(*slot_);
}

void Region::join(bool use_buffer) {
  // A captured graph, work that could not be recorded, or another library may keep the buffer.
  if (std::ranges::any_of(slot_->busy, is_open_ended)) drop_buffer(*slot_);
  try {
    if (use_buffer) provide(*slot_, stream_);
  } catch (const OutOfMemory&) {
    if (config_.spill == Spill::fail) throw;  // Spills, with no overallocation, may still fit.
  }
  for (const Event& event : slot_->busy) {
    on_gpu() ? pools_.backend().order_after(queue(), event) : wait(event);
  }
  joined_ = slot_->cycle =
      std::make_shared<Cycle>(workspace_, number_, stream_, kind_ == MemoryKind::pinned);
  slot_->busy.clear();

  const Bytes buffer =
      file_ ? file_->buffer(slot_ - slots_.data()) : slot_->buffer.bytes().first(slot_->capacity);
  use_buffer_ = use_buffer;
  bump_.next = start_ = buffer.data();
  limit_ = start_ + (use_buffer ? buffer.size() : 0);
  set_enabled(true);
}

std::byte* Region::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::size_t aligned = round_up(std::min(bytes, unlimited / 2), config_.alignment);
  if (bytes <= static_cast<std::size_t>(bump_.end - bump_.next)) {
    return std::exchange(bump_.next, bump_.next + aligned);
  }
  if (config_.spill == Spill::fail && enabled_ && use_buffer_) {
    throw OutOfMemory(
        fmt::format("workspace {} is full, and may not spill: asked for {} with {} of {} used",
                    quote(workspace_->name), format_size(bytes), format_size(used_bytes()),
                    format_size(stats_.capacity_bytes)));
  }
  std::byte* memory = slot_->spills.emplace_back(allocator_.allocate(bytes, stream_)).data();
  if (enabled_) stats_.spilled_bytes += aligned;
  return memory;
}

void Region::set_enabled(bool enabled) noexcept {
  enabled_ = enabled;
  bump_.end = enabled ? limit_ : bump_.next;
}

void Region::leave() noexcept {
  stats_.last_cycle_bytes = used_bytes() + std::exchange(stats_.spilled_bytes, 0);
  stats_.peak_cycle_bytes = std::max(stats_.peak_cycle_bytes, stats_.last_cycle_bytes);
  bump_.next = bump_.end = start_ = limit_ = nullptr;
  if (std::exchange(joined_, nullptr) == nullptr) return;
  if (!is_ring()) return expire(*slot_);
  for (Block& spill : slot_->spills) spill.leave_stream();
}

void Region::learn() noexcept {
  const std::size_t capacity = stats_.capacity_bytes;
  if (config_.learning == WorkspaceConfig::Learning::none || stats_.peak_cycle_bytes <= capacity)
    return;
  if (capacity > 0 && config_.spill != Spill::reallocate) return;
  stats_.capacity_bytes = capacity_for(config_, stats_.peak_cycle_bytes, config_.min_bytes);
}

void Region::provide(std::optional<Stream> stream) {
  for (Slot& slot : slots_) {
    if (!slot.cycle) provide(slot, stream);
  }
}

void Region::provide(Slot& slot, std::optional<Stream> stream) {
  const std::size_t capacity = stats_.capacity_bytes;
  if (file_ || slot.capacity == capacity) return;
  drop_buffer(slot);
  // On the stream, it can take the memory of the spills and of the old buffer.
  Block buffer = stream ? allocator_.allocate(capacity, *stream) : allocator_.allocate(capacity);
  if (stream && on_gpu())
    slot.busy.push_back(pools_.backend().record({workspace_->device, *stream}));
  buffer.leave_stream();
  slot.buffer = std::move(buffer);
  slot.capacity = capacity;
}

void Region::release() noexcept {
  for (Slot& slot : slots_) {
    expire(slot);
    drop_buffer(slot);
  }
}

void Region::expire(Slot& slot) const noexcept {
  if (!slot.cycle) return;
  const Event closed = slot.cycle->left_home();
  slot.busy = std::exchange(slot.cycle, nullptr)->expire();
  // Spills that still belong to the cycle's stream return to it, in its order.
  const bool spills_have_stream = on_gpu() && !is_ring() && closed != never();
  for (Block& spill : slot.spills) {
    for (const Event& event : slot.busy) spill.hold_until(event);
    if (!spills_have_stream) spill.hold_until(closed);
  }
  slot.spills.clear();
  if (closed) slot.busy.push_back(closed);
}

void Region::drop_buffer(Slot& slot) noexcept {
  for (Event& event : slot.busy) slot.buffer.hold_until(std::move(event));
  slot.busy.clear();
  slot.buffer = {};
  slot.capacity = 0;
}

WorkspaceStats Region::stats() const {
  WorkspaceStats stats = stats_;
  stats.used_bytes = used_bytes();
  for (const Slot& slot : slots_) {
    stats.reserved_bytes += slot.buffer.size();
    for (const Block& spill : slot.spills) stats.reserved_bytes += spill.size();
  }
  return stats;
}

}  // namespace repliq::detail
