#include "memory/workspace/config.hpp"

#include <algorithm>
#include <bit>

#include "core/fail.hpp"
#include "core/units.hpp"
#include "device/upstream.hpp"

namespace repliq::detail {
namespace {

/// More than any machine has, and far from overflow.
constexpr std::size_t largest_capacity = std::size_t{1} << 50;
constexpr std::size_t most_cycles_alive = 4096;

}  // namespace

void check_config(const WorkspaceConfig& config) {
  using Config = WorkspaceConfig;
  if (!std::has_single_bit(config.alignment) || config.alignment < 8 ||
      config.alignment > block_alignment) {
    reject("alignment {} is not a power of two from 8 to {}", config.alignment, block_alignment);
  }
  if (!(config.overallocation >= 0 && config.overallocation <= 1000)) {
    reject("overallocation {} is not between 0 and 1000", config.overallocation);
  }
  if (config.cycles_alive < 1 || config.cycles_alive > most_cycles_alive) {
    reject("cycles_alive {} is not between 1 and {}", config.cycles_alive, most_cycles_alive);
  }
  if (config.min_bytes > config.max_bytes) {
    reject("min_bytes {} is above max_bytes {}", config.min_bytes, config.max_bytes);
  }
  if (config.initial_bytes > largest_capacity) {
    reject("initial_bytes {} is more than any machine has", config.initial_bytes);
  }
  if (config.spill == Config::Spill::reallocate) {
    if (config.learning == Config::Learning::none)
      reject("spill is reallocate, but learning is none");
    if (!config.file.empty()) reject("spill is reallocate, but a file has a fixed size");
  }
}

std::size_t capacity_for(const WorkspaceConfig& config, std::size_t bytes, std::size_t least) {
  if (config.allocation == WorkspaceConfig::Allocation::overallocate) {
    bytes += static_cast<std::size_t>(static_cast<double>(bytes) * config.overallocation);
  }
  const std::size_t most = std::min(config.max_bytes, largest_capacity) & -config.alignment;
  return round_up(std::min(std::max(bytes, least), most), config.alignment);
}

}  // namespace repliq::detail
