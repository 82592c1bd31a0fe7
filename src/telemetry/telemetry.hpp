#pragma once

#include "telemetry/trace.hpp"
#include "telemetry/traffic.hpp"

namespace repliq::detail {

/// What a context records of its own work, from before it has memory until after it has closed.
struct Telemetry {
  Trace trace;
  Traffic traffic{trace};
};

}  // namespace repliq::detail
