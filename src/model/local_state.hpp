#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include <repliq/memory.hpp>
#include <repliq/workspaces.hpp>

#include "core/forks.hpp"
#include "core/random.hpp"
#include "core/settings.hpp"
#include "memory/pools.hpp"
#include "model/pack_directory.hpp"
#include "telemetry/telemetry.hpp"

namespace repliq::detail {

/// What one process has for itself: its devices, its memory, and the packs that lie there. It knows
/// no other process, and lives for as long as any store, snapshot or working copy does.
struct LocalState {
  LocalState(Settings chosen, std::shared_ptr<Pools> allocators,
             std::shared_ptr<Telemetry> telemetry)
      : settings(std::move(chosen)),
        pools(std::move(allocators)),
        memory(new MemoryManager(pools, settings)),
        workspaces(new Workspaces(pools, settings.workspace_debug)),
        telemetry_(std::move(telemetry)) {}

  Backend& backend() const noexcept { return pools->backend(); }
  const Device& current_device() const { return backend().current_device(); }
  const Log& log() const noexcept { return pools->log(); }
  Trace& trace() const noexcept { return telemetry_->trace; }
  Traffic& traffic() const noexcept { return telemetry_->traffic; }
  bool is_forked() const noexcept { return home_.is_forked(); }

  /// How many replicas of a pack its devices read. Host devices all read one.
  std::size_t replica_count() const noexcept {
    return backend().is_host() ? 1 : backend().devices().size();
  }
  std::size_t host_replica() const noexcept { return backend().is_host() ? 0 : replica_count(); }
  /// The replica that a device reads. Throws unless the device is this process's.
  std::size_t replica_of(const Device& device) const {
    const std::size_t index = backend().index_of(device);
    return device.is_host() ? 0 : index;
  }
  /// For a pack or a store. No other process gets the same, whichever groups it joins.
  std::uint64_t next_id() noexcept { return ++last_id_; }

  const Settings settings;
  const std::shared_ptr<Pools> pools;
  // These two are null once the context has closed.
  std::unique_ptr<MemoryManager> memory;
  std::unique_ptr<Workspaces> workspaces;
  PackDirectory directory;
  /// Whether a context with Options::survive has left its last group.
  std::atomic<bool> has_closed = false;

 private:
  std::shared_ptr<Telemetry> telemetry_;
  std::atomic<std::uint64_t> last_id_ = unique_number() / 2;
  HomeProcess home_;
};

}  // namespace repliq::detail
