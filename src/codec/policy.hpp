#pragma once

#include "model/local_state.hpp"

namespace repliq::detail {

/// Whether to look for deltas, for bytes that do or do not cross between nodes through an endpoint.
inline bool deltas_pay(const LocalState& local, bool across_nodes) noexcept {
  // About the rate at which one core finds a delta, or applies one.
  constexpr double as_fast_as_deltas = 3e9;
  if (local.settings.deltas != Deltas::automatic) return local.settings.deltas == Deltas::always;
  return across_nodes && local.traffic().link_rate < as_fast_as_deltas;
}

}  // namespace repliq::detail
