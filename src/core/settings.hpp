#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/memory.hpp>
#include <repliq/options.hpp>

#include "core/log.hpp"
#include "core/units.hpp"

namespace repliq::detail {

struct DeviceRequest {
  enum class Kind { automatic, host, cuda };

  Kind kind = Kind::automatic;
  int host_devices = 1;
  /// Empty when the node's ranks share out its GPUs.
  std::vector<int> ordinals{};
  /// As in Options.
  bool one_gpu = false;
  std::optional<int> preferred_gpu{};

  /// For a newcomer, which chooses before it has met its node's other ranks: its position among
  /// them, and their number, which is 0 if its launcher has not said.
  std::optional<std::pair<int, int>> seat{};
};

DeviceRequest parse_devices(std::string_view text);

/// Options, once variables and defaults have filled the gaps.
struct Settings {
  DeviceRequest devices;
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  std::chrono::milliseconds stall_warning = std::chrono::minutes(1);
  bool nccl = true;
  bool nccl_fetch = false;
  Deltas deltas = Deltas::automatic;
  bool shared_memory = true;
  std::size_t chunk_bytes = mib;
  std::size_t bucket_bytes = 128 * mib;
  int threads = 1;
  LogLevel log_level = LogLevel::warn;
  std::string trace;

  AllocatorMode allocator = AllocatorMode::cache_all;
  std::size_t memory_limit = unlimited;
  std::size_t cache_limit = unlimited;
  std::size_t host_cache_limit = unlimited;
  std::size_t largest_cached_block = unlimited;
  std::size_t preallocate = 0;
  std::size_t sub_tensor_cache = 64 * mib;
  ReclaimPolicy reclaim;
  WorkspaceDebug workspace_debug = WorkspaceDebug::off;
};

/// Throws, naming the option or variable, if a value does not parse or is out of range.
Settings resolve(const Options& options);

}  // namespace repliq::detail
