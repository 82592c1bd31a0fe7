#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <fmt/core.h>

#include <repliq/export.hpp>

// Exported for the command alone. Defined in cuda/, or in no_cuda.cpp.
namespace repliq::detail {

struct GpuSurvey {
  struct Gpu {
    std::string name;
    std::string uuid;
    std::size_t memory_bytes = 0;
    /// The ordinals whose memory it can address.
    std::vector<int> peers{};
  };

  /// As CUDA numbers them, such as 13000, or 0 if there is none.
  int runtime_version = 0;
  int driver_version = 0;
  /// By ordinal.
  std::vector<Gpu> gpus{};
  /// Why there are none.
  std::string absence{};
};

REPLIQ_API GpuSurvey survey_gpus();

/// Such as "13.0", or "none".
inline std::string cuda_version_text(int version) {
  return version == 0 ? "none" : fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace repliq::detail
