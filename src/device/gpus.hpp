#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/backend.hpp"

// Defined in cuda/, or in no_cuda.cpp in a build without the toolkit.
namespace repliq::detail {

struct VisibleGpus {
  /// One per CUDA ordinal. Unlike an ordinal, a UUID means the same GPU in every process.
  std::vector<std::string> uuids;
  /// Why there are none.
  std::string absence;
  /// Whether that is because the machine has a driver which does not work.
  bool driver_is_at_fault = false;
};

/// Makes no CUDA context, and so takes no memory on GPUs that belong to other ranks.
VisibleGpus find_gpus();

std::shared_ptr<Backend> make_cuda_backend(const std::vector<int>& ordinals);

}  // namespace repliq::detail
