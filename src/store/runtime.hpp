#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>

#include <repliq/memory.hpp>
#include <repliq/workspaces.hpp>

#include "comm/arena_exchange.hpp"
#include "comm/job.hpp"
#include "comm/topology.hpp"
#include "comm/transport.hpp"
#include "core/settings.hpp"
#include "memory/pools.hpp"
#include "store/delta/bases.hpp"
#include "store/pack_directory.hpp"

namespace repliq::detail {

class Courier;
class Reductions;

/// What a Context is made of. Its stores share it, so that they can be read after it has gone.
struct Runtime : std::enable_shared_from_this<Runtime> {
  /// Collective. Without a communicator, it joins the launcher's job unless the options say
  /// `alone`. With `always_in_arena`, host replicas lie in an arena even on a rank that shares
  /// with none, so that they can be mapped privately.
  Runtime(std::optional<MPI_Comm> communicator, const Options& options,
          bool always_in_arena = false);
  ~Runtime();
  /// Collective. Ends all communication, and leaves the replicas.
  void close() noexcept;
  /// Makes close wait as briefly as it does while an exception unwinds.
  void leave_in_haste() noexcept { exceptions_at_start_ = -1; }

  Backend& backend() const noexcept { return pools->backend(); }
  int rank() const noexcept { return job.channel().rank(); }
  const Device& current_device() const { return backend().current_device(); }
  /// How many bytes of neighbouring packs may travel as one extent.
  std::size_t longest_extent() const noexcept { return longest_extent_; }
  std::uint64_t next_pack_id() noexcept {
    return static_cast<std::uint64_t>(rank()) << Pack::owner_shift | ++packs_made_;
  }
  /// Host devices all read one replica.
  std::size_t replica_count() const noexcept {
    return backend().is_host() ? 1 : backend().devices().size();
  }
  /// Throws unless the device is this rank's.
  std::size_t replica_of(const Device& device) const {
    const std::size_t index = backend().index_of(device);
    return device.is_host() ? 0 : index;
  }
  SharedArena& arena_of(int owner) const {
    return owner == rank() ? *shared.own : *shared.others.at(owner);
  }
  /// Whether to look for deltas, for bytes that do or do not cross between nodes by MPI.
  bool deltas_pay(bool across_nodes) const noexcept;

  Job job;
  Settings settings;
  SharedMemory shared;
  Topology topology;
  std::vector<int> devices_of_ranks;
  std::shared_ptr<Pools> pools;
  std::unique_ptr<MemoryManager> memory;
  std::unique_ptr<Workspaces> workspaces;
  Traffic traffic{job.trace()};
  std::unique_ptr<Transport> transport;
  /// Every way in which a broadcast's bytes travel in this job.
  std::vector<std::string> transport_names;
  std::uint64_t stores_made = 0;
  PackDirectory directory;
  std::shared_ptr<Bases> bases = std::make_shared<Bases>(rank());
  /// From the first lazy store on, in a job of several ranks.
  std::unique_ptr<Courier> courier;
  std::unique_ptr<Reductions> reductions;

 private:
  void start(Call& call, const Options& options, bool always_in_arena);
  void choose_transport(Call& call, const std::vector<std::string>& own_gpus);

  std::size_t longest_extent_ = 0;
  std::atomic<std::uint64_t> packs_made_ = 0;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace repliq::detail
