#pragma once

#include <memory>
#include <vector>

#include "device/driver_gate.hpp"
#include "device/upstream.hpp"

namespace repliq::detail {

using SharedGate = std::shared_ptr<DriverGate>;

/// A growable range of virtual memory that `peers` can also address, or cudaMalloc on a GPU that
/// has no virtual memory, and in direct mode.
std::unique_ptr<Upstream> make_gpu_memory(int ordinal, const std::vector<int>& peers,
                                          SharedGate gate, bool direct);

/// Page-locked host memory, for every GPU.
std::unique_ptr<Upstream> make_pinned_memory(int ordinal, SharedGate gate, bool direct);
/// As Backend::pin_pages, for all GPUs.
std::shared_ptr<void> register_pages(std::span<std::byte> pages, int ordinal, SharedGate gate);

}  // namespace repliq::detail
