#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/settings.hpp"
#include "device/backend.hpp"
#include "group/call.hpp"

namespace repliq::detail {

/// The ordinals for the rank at `position` among `ranks` that see the same `gpus`: an even share of
/// them, or one in turn if there are too few.
std::vector<int> share_out_gpus(int gpus, int ranks, int position);

struct DeviceChoice {
  std::shared_ptr<Backend> backend;
  /// The UUID of each device's GPU. Empty on the host.
  std::vector<std::string> gpus;
};

/// Collective. A rank that has a `choice` from an earlier group keeps it.
DeviceChoice choose_devices(Call& call, const Log& log, const DeviceRequest& request,
                            DeviceChoice choice);

}  // namespace repliq::detail
