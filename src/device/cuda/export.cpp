#include "device/cuda/export.hpp"

#include <cstring>
#include <utility>

#include "device/cuda/runtime.hpp"

namespace repliq::detail {
namespace {

/// Null if `acquire` fails, as it does between GPUs that cannot reach each other. It is released
/// only as the context closes, when no collective is being launched.
template <class Acquire>
std::shared_ptr<std::byte> own(int ordinal, const SharedGate& gate, Acquire acquire,
                               cudaError_t (*release)(void*)) {
  void* memory = nullptr;
  {
    const DriverGate::Pass outside_launches(*gate);
    const CurrentGpu gpu(ordinal);
    if (!succeeded(acquire(&memory))) return nullptr;
  }
  return {static_cast<std::byte*>(memory), [=](std::byte* start) {
            if (cuda_is_unloading()) return;
            try {
              const CurrentGpu gpu(ordinal);
              succeeded(release(start));
            } catch (const std::exception&) {
              // The GPU has faulted, and its memory goes with the process.
            }
          }};
}

}  // namespace

// An IPC handle can name only a whole allocation from cudaMalloc, so this bypasses the allocator.
ExportedMemory export_gpu_memory(int ordinal, std::size_t bytes, const SharedGate& gate) {
  auto memory = own(
      ordinal, gate, [&](void** start) { return cudaMalloc(start, bytes); }, cudaFree);
  const CurrentGpu gpu(ordinal);
  cudaIpcMemHandle_t handle{};
  if (!memory || !succeeded(cudaIpcGetMemHandle(&handle, memory.get()))) return {};
  return {std::move(memory), {handle.reserved, sizeof handle.reserved}};
}

std::shared_ptr<std::byte> import_gpu_memory(int ordinal, std::string_view handle,
                                             const SharedGate& gate) {
  cudaIpcMemHandle_t known{};
  handle.copy(known.reserved, sizeof known.reserved);
  const auto open = [&](void** start) {
    return cudaIpcOpenMemHandle(start, known, cudaIpcMemLazyEnablePeerAccess);
  };
  return own(ordinal, gate, open, cudaIpcCloseMemHandle);
}

}  // namespace repliq::detail
