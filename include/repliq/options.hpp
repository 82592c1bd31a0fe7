#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/export.hpp>
#include <repliq/log.hpp>

namespace repliq {

enum class AllocatorMode : std::uint8_t {
  direct,      ///< Each request goes to cudaMalloc or the C library, where sanitizers can see it.
  cache_host,  ///< The same on GPUs, with host and pinned memory cached.
  cache_all,
};

/// When arrays travel coded: as steps from their last values, or compressed if they have none.
enum class Deltas : std::uint8_t {
  off,
  automatic,  ///< Between nodes, on each link for as long as that is measured to be faster.
  always,     ///< Wherever bytes are copied from one rank to another.
};

enum class WorkspaceDebug : std::uint8_t {
  off,
  spill,   ///< Each allocation is a block of its own, which still ends with its cycle.
  bypass,  ///< Arrays are detached, and live as long as their handles.
};

/// Gives this rank's bytes to every rank, and returns those of all, in one order everywhere.
using AllGather = std::function<std::vector<std::string>(const std::string&)>;

/// The settings of a Context. One that is left unset comes from the variable named beside it, or
/// else has the default shown there.
struct Options {
  /// `auto`, `host[:N]` or `cuda[:LIST]`. REPLIQ_DEVICES, auto.
  std::optional<std::string> devices{};
  /// How long a wait on other ranks may last without progress. REPLIQ_TIMEOUT, 600s.
  std::optional<std::chrono::milliseconds> timeout{};
  /// When such a wait is first logged. REPLIQ_STALL_WARNING, 60s or half the timeout if less.
  std::optional<std::chrono::milliseconds> stall_warning{};
  /// Asked about every 20 ms, by any thread that is in a long call, whether to stop. The call then
  /// throws, with ErrorCode::interrupted. That is fatal to the context if the call is collective.
  std::function<bool()> interrupt{};
  /// Whether GPUs talk through NCCL where it can serve. REPLIQ_NCCL, on.
  std::optional<bool> nccl{};
  /// Whether a lazy fetch from another node may use NCCL too. REPLIQ_NCCL_FETCH, off.
  std::optional<bool> nccl_fetch{};
  /// REPLIQ_DELTAS: `off`, `auto` or `always`; auto.
  std::optional<Deltas> deltas{};
  /// Whether the host ranks of a node share one copy of each array. REPLIQ_SHARED_MEMORY, on.
  std::optional<bool> shared_memory{};
  /// The largest raw chunk of payload; it also sizes host averages' buckets. REPLIQ_CHUNK_BYTES,
  /// 1MiB.
  std::optional<std::size_t> chunk_bytes{};
  /// The largest NCCL call, and the largest part of a staged pull. REPLIQ_BUCKET_BYTES, 128MiB.
  std::optional<std::size_t> bucket_bytes{};
  /// Threads that read and copy, on the host. REPLIQ_THREADS, its cores up to 16.
  std::optional<int> threads{};
  /// REPLIQ_LOG_LEVEL, warn.
  std::optional<LogLevel> log_level{};
  /// Without one, logs go to stderr.
  Logger logger{};
  /// A file for the timeline of all ranks, which rank 0's choice decides. REPLIQ_TRACE, unset.
  std::optional<std::string> trace{};

  /// REPLIQ_ALLOCATOR, cache_all.
  std::optional<AllocatorMode> allocator{};
  /// The most memory that each allocator may hold. REPLIQ_MEMORY_LIMIT, unset.
  std::optional<std::size_t> memory_limit{};
  /// The most that each GPU's allocator keeps cached. REPLIQ_CACHE_LIMIT, unset.
  std::optional<std::size_t> cache_limit{};
  /// The same for each allocator of host memory. REPLIQ_HOST_CACHE_LIMIT, unset.
  std::optional<std::size_t> host_cache_limit{};
  /// A larger block is not cached. REPLIQ_LARGEST_CACHED_BLOCK, unset.
  std::optional<std::size_t> largest_cached_block{};
  /// What each device's allocator takes at start-up. REPLIQ_PREALLOCATE, 0.
  std::optional<std::size_t> preallocate{};
  /// The size of each device's cache of sub-tensor offsets. REPLIQ_SUB_TENSOR_CACHE, 64MiB.
  std::optional<std::size_t> sub_tensor_cache{};
  /// The fields of ReclaimPolicy. REPLIQ_RECLAIM_EVERY, 0; _WINDOW, 100ms; _PERIOD, 0.
  std::optional<std::uint64_t> reclaim_every{};
  std::optional<std::chrono::milliseconds> reclaim_window{};
  std::optional<std::chrono::milliseconds> reclaim_period{};
  /// REPLIQ_WORKSPACE_DEBUG, off.
  std::optional<WorkspaceDebug> workspace_debug{};

  /// Whether to be a job of one rank, whatever started this process. REPLIQ_ALONE, off.
  std::optional<bool> alone{};
  /// Whether devices `auto` means one GPU for each rank, in place of an even share of its node's.
  bool one_gpu = false;
  /// The ordinal of that GPU. Without it, the ranks of a node take theirs in order. So they do if
  /// several give 0, which is what CUDA reports to a thread that has not chosen.
  std::optional<int> preferred_gpu{};

  /// HOST:PORT. With it the ranks talk over TCP, and meet where rank 0 listens. REPLIQ_RENDEZVOUS.
  std::optional<std::string> rendezvous{};
  /// With a rendezvous address: this process's rank, and how many there are. RANK, WORLD_SIZE.
  std::optional<int> rank{};
  std::optional<int> world_size{};
  /// In place of an address: the constructor calls this twice, and the order of its result gives
  /// the ranks. They then talk over TCP. Unless they have a token, they make one and pass it here.
  AllGather all_gather{};
  /// The secret that admits a process to a job over TCP. REPLIQ_TOKEN, or REPLIQ_TOKEN_FILE's text.
  std::optional<std::string> token{};
  /// The network interface for TCP. REPLIQ_INTERFACE, the one that leads to the rendezvous address.
  std::optional<std::string> interface {};
  /// How long to wait for all ranks to come to the rendezvous. REPLIQ_START_TIMEOUT, the timeout.
  std::optional<std::chrono::milliseconds> start_timeout{};

  /// Keeps host replicas in shared memory even where no other rank reads them, so that export_array
  /// can map them.
  bool mappable_replicas = false;

  /// Whether the job outlives lost ranks. It needs a rendezvous address, which may then be several,
  /// with commas between them. REPLIQ_SURVIVE, off.
  std::optional<bool> survive{};
  /// How long a rank's process may be frozen or out of reach before it is lost.
  /// REPLIQ_HEARTBEAT_TIMEOUT, 4s.
  std::optional<std::chrono::milliseconds> heartbeat_timeout{};
  /// Whether this process may only join a running job, and never start one. REPLIQ_REPLACEMENT,
  /// off.
  std::optional<bool> replacement{};
};

/// Reads a size such as "4096", "512MiB" or "1.5GB". Throws if it is not one.
REPLIQ_API std::size_t parse_size(std::string_view text);
/// Writes a size for people, such as "474.7 MiB".
REPLIQ_API std::string format_size(std::size_t bytes);

}  // namespace repliq
