#pragma once

#include <cstddef>

#include <repliq/workspace_config.hpp>

namespace repliq::detail {

/// Throws, naming the field, if the configuration makes no sense.
void check_config(const WorkspaceConfig& config);

/// How many cycles have memory at once.
inline std::size_t buffer_count(const WorkspaceConfig& config) {
  return config.reset == WorkspaceConfig::Reset::circular ? config.cycles_alive : 1;
}

/// The size of a buffer for cycles of `bytes`, but of at least `least`.
std::size_t capacity_for(const WorkspaceConfig& config, std::size_t bytes, std::size_t least);

}  // namespace repliq::detail
