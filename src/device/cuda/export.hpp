#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "device/backend.hpp"
#include "device/cuda/upstreams.hpp"

// As Backend::export_memory and import_memory.
namespace repliq::detail {

ExportedMemory export_gpu_memory(int ordinal, std::size_t bytes, const SharedGate& gate);
std::shared_ptr<std::byte> import_gpu_memory(int ordinal, std::string_view handle,
                                             const SharedGate& gate);

}  // namespace repliq::detail
