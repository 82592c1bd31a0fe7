#include <fmt/format.h>

#include "device/cuda/runtime.hpp"
#include "device/gpu_survey.hpp"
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

GpuSurvey survey_gpus() {
  const VisibleGpus visible = find_gpus();
  GpuSurvey survey{.runtime_version = CUDART_VERSION, .absence = visible.absence};
  check(cudaDriverGetVersion(&survey.driver_version), "cudaDriverGetVersion");
  const int count = static_cast<int>(visible.uuids.size());
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
    GpuSurvey::Gpu& gpu =
        survey.gpus.emplace_back(GpuSurvey::Gpu{properties.name, "GPU", properties.totalGlobalMem});
    // As nvidia-smi writes it.
    for (int at = 0; const unsigned char byte : visible.uuids[ordinal]) {
      const bool starts_group = at == 0 || (at >= 4 && at <= 10 && at % 2 == 0);
      gpu.uuid += fmt::format("{}{:02x}", starts_group ? "-" : "", byte);
      ++at;
    }
    for (int peer = 0; peer < count; ++peer) {
      int can_access = 0;
      if (peer == ordinal) continue;
      check(cudaDeviceCanAccessPeer(&can_access, ordinal, peer), "cudaDeviceCanAccessPeer");
      if (can_access != 0) gpu.peers.push_back(peer);
    }
  }
  return survey;
}

}  // namespace repliq::detail
