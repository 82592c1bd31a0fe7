#include <fmt/format.h>

#include "device/cuda/runtime.hpp"
#include "device/gpu_survey.hpp"
#include "device/gpus.hpp"

namespace repliq::detail {
namespace {

VisibleGpus explain_absence(cudaError_t status) {
  int driver = 0;
  succeeded(cudaDriverGetVersion(&driver));
  // A machine with no driver gives the same status as one whose driver is too old.
  if (status == cudaErrorInsufficientDriver && driver > 0) {
    return {{},
            fmt::format("the driver supports CUDA {}, and repliq was built for {}",
                        cuda_version_text(driver), cuda_version_text(CUDART_VERSION)),
            true};
  }
  const bool has_none =
      driver == 0 || status == cudaErrorNoDevice || status == cudaErrorStubLibrary;
  return {{}, fmt::format("CUDA says: {}", cudaGetErrorString(status)), !has_none};
}

}  // namespace

VisibleGpus find_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (!succeeded(status)) return explain_absence(status);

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
  succeeded(cudaDriverGetVersion(&survey.driver_version));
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
