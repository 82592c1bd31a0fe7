#include <fmt/core.h>

#include "device/cuda/runtime.hpp"
#include "device/gpus.hpp"

namespace repliq::detail {

VisibleGpus find_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (!succeeded(status)) return {{}, fmt::format("CUDA says: {}", cudaGetErrorString(status))};

  VisibleGpus gpus{{}, count == 0 ? "CUDA sees none" : ""};
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
    gpus.uuids.emplace_back(properties.uuid.bytes, sizeof properties.uuid.bytes);
  }
  return gpus;
}

}  // namespace repliq::detail
