#include "memory/workspace/workspace_state.hpp"

#include <utility>

#include "memory/new_array.hpp"
#include "memory/workspace/config.hpp"

namespace repliq::detail {

WorkspaceState::WorkspaceState(std::shared_ptr<Pools> pools, std::string_view name, Device device,
                               WorkspaceConfig config)
    : pools_(std::move(pools)),
      identity_(new WorkspaceIdentity{std::string(name), device}),
      config_(std::move(config)) {
  const bool pinned =
      !device.is_host() && config_.mirroring == WorkspaceConfig::Mirroring::host_only;
  try {
    check_config(config_);
    if (!config_.file.empty() && !device.is_host() && !pinned) {
      reject("a file cannot back {}; set mirroring to host_only", to_string(device));
    }
    const MemoryKind kind = !config_.file.empty() ? MemoryKind::host
                            : pinned              ? MemoryKind::pinned
                                                  : MemoryKind::device;
    main_.emplace(*pools_, config_, identity_, kind).provide(std::nullopt);
  } catch (const Error& error) {
    fail(error.code(), "workspace {}: {}", quote(name), error.what());
  }
}

bool WorkspaceState::holds(const Array& array) const {
  const Cycle* cycle = Cycle::of(array);
  return cycle != nullptr && &cycle->workspace() == identity_.get();
}

void WorkspaceState::require_alive() const {
  if (!main_) fail(ErrorCode::not_found, "workspace {} has been destroyed", quote(identity_->name));
}

void WorkspaceState::require_open(bool open, std::string_view action) const {
  if (is_open() == open) return;
  reject("cannot {} workspace {}: it is {}", action, quote(identity_->name),
         open ? "closed" : "open");
}

void WorkspaceState::enter(Stream stream, WorkspaceDebug debug) {
  require_alive();
  if (identity_->device.is_host()) stream = {};
  if (is_open()) {
    if (stream != stream_) reject("workspace {} is open on another stream", quote(identity_->name));
    ++scopes_;
    return;
  }
  pools_->backend().refuse_capture({identity_->device, stream});
  main_->turn_to(cycles_ + 1, stream);
  if (mirror_) mirror_->turn_to(cycles_ + 1, stream);
  main_->join(debug == WorkspaceDebug::off);
  identity_->open_cycle = cycles_ + 1;
  stream_ = stream;
  debug_ = debug;
  enabled_ = true;
  scopes_ = 1;
}

void WorkspaceState::leave() noexcept {
  if (scopes_ == 1) {
    const Event closed =
        record_or_never(pools_->backend(), main_->cycle()->home().value_or(Queue{}));
    main_->cycle()->close(closed);
    if (mirror_ && mirror_->cycle()) mirror_->cycle()->close(closed);
    identity_->open_cycle = 0;
    ++cycles_;
    end_cycle(*main_);
    if (mirror_) end_cycle(*mirror_);
  }
  --scopes_;  // Last, so that a purge by the allocations above leaves this workspace alone.
}

void WorkspaceState::end_cycle(Region& region) noexcept {
  const bool joined = region.cycle() != nullptr;
  region.leave();
  const bool still_watching = config_.learning == WorkspaceConfig::Learning::over_time &&
                              region.capacity() == 0 &&
                              (config_.learning_cycles == 0 || cycles_ < config_.learning_cycles);
  if (still_watching || debug_ != WorkspaceDebug::off) return;
  const std::size_t before = region.capacity();
  region.learn();
  try {
    if (joined && region.capacity() > before) region.provide(stream_);
  } catch (const std::exception& error) {
    pools_->log().warn(
        fmt::format("workspace {} could not grow, and will try again when it opens: {}",
                    quote(identity_->name), error.what()));
  }
}

bool WorkspaceState::uses_mirror(MemoryKind kind) const noexcept {
  return kind != MemoryKind::device && !identity_->device.is_host() &&
         main_->kind() == MemoryKind::device;
}

Array WorkspaceState::allocate(DType dtype, const Shape& shape, ArrayOptions options) {
  const bool mirrored = uses_mirror(options.kind);
  options.kind = mirrored ? MemoryKind::pinned : main_->kind();
  if (debug_ == WorkspaceDebug::bypass)
    return allocate_array(*pools_, dtype, shape, queue(), options);

  const std::size_t bytes = byte_size(dtype, shape);
  if (mirrored && !mirror_) {
    mirror_.emplace(*pools_, config_, identity_, MemoryKind::pinned).turn_to(cycles_ + 1, stream_);
  }
  // Joining makes the host wait for the last cycle, so it is left until there is a need.
  if (mirrored && !mirror_->cycle()) {
    mirror_->join(debug_ == WorkspaceDebug::off);
    mirror_->set_enabled(enabled_);
  }
  Region& region = mirrored ? *mirror_ : *main_;
  const bool on_device = options.kind == MemoryKind::device || identity_->device.is_host();
  return make_array(*pools_,
                    {region.cycle(),
                     *region.cycle(),
                     {region.allocate(bytes), bytes},
                     on_device ? queue() : Queue{}},
                    dtype, shape, options);
}

void WorkspaceState::set_enabled(bool enabled) {
  require_open(true, "switch");
  enabled_ = enabled;
  main_->set_enabled(enabled);
  if (mirror_) mirror_->set_enabled(enabled);
}

void WorkspaceState::resize() {
  require_alive();
  require_open(false, "resize");
  for (std::optional<Region>* region : {&main_, &mirror_}) {
    if (!*region) continue;
    (*region)->learn();
    (*region)->provide(std::nullopt);
  }
}

WorkspaceStats WorkspaceState::stats(MemoryKind kind) const {
  require_alive();
  const std::optional<Region>& region = uses_mirror(kind) ? mirror_ : main_;
  WorkspaceStats stats = region ? region->stats() : WorkspaceStats{};
  stats.cycles = cycles_;
  return stats;
}

void WorkspaceState::purge() noexcept {
  if (is_open() || config_.reset == WorkspaceConfig::Reset::circular) return;
  if (main_) main_->release();
  if (mirror_) mirror_->release();
}

void WorkspaceState::destroy() noexcept {
  main_.reset();
  mirror_.reset();
}

}  // namespace repliq::detail
