#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>

#include <repliq/memory.hpp>
#include <repliq/workspaces.hpp>

#include "comm/arena_exchange.hpp"
#include "comm/job.hpp"
#include "comm/topology.hpp"
#include "comm/transport.hpp"
#include "core/settings.hpp"
#include "memory/pools.hpp"

namespace repliq::detail {

/// What a Context is made of. Its stores share it, so that they can be read after it has gone.
struct Runtime {
  /// Collective.
  Runtime(MPI_Comm communicator, const Options& options);
  /// Collective. Ends all communication, and leaves the replicas.
  void close() noexcept;

  Backend& backend() const noexcept { return pools->backend(); }
  int rank() const noexcept { return job.channel().rank(); }
  const Device& current_device() const { return backend().current_device(); }
  /// How many bytes of neighbouring packs may travel as one extent.
  std::size_t longest_extent() const {
    return transport->prefers_long_extents() ? settings.bucket_bytes : 0;
  }
  std::uint64_t next_pack_id() noexcept {
    return static_cast<std::uint64_t>(rank()) << 44 | ++packs_made_;
  }

  Job job;
  Settings settings;
  SharedMemory shared;
  Topology topology;
  std::shared_ptr<Pools> pools;
  std::unique_ptr<MemoryManager> memory;
  std::unique_ptr<Workspaces> workspaces;
  Traffic traffic;
  std::unique_ptr<Transport> transport;
  /// Every way in which a broadcast's bytes travel in this job.
  std::vector<std::string> transport_names;
  std::uint64_t stores_made = 0;

 private:
  void start(Call& call, const Options& options);
  void choose_transport(Call& call, const std::vector<std::string>& own_gpus);

  std::atomic<std::uint64_t> packs_made_ = 0;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace repliq::detail
