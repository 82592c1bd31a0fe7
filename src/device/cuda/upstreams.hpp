#pragma once

#include <memory>
#include <shared_mutex>
#include <vector>

#include "device/upstream.hpp"

namespace repliq::detail {

using DriverGate = std::shared_ptr<std::shared_mutex>;

/// A growable range of virtual memory that `peers` can also address, or cudaMalloc on a GPU that
/// has no virtual memory.
std::unique_ptr<Upstream> make_gpu_memory(int ordinal, const std::vector<int>& peers,
                                          DriverGate gate);

/// Page-locked host memory, for every GPU.
std::unique_ptr<Upstream> make_pinned_memory(int ordinal, DriverGate gate);

}  // namespace repliq::detail
