#pragma once

#include <cuda_runtime_api.h>

#include "sim/machine.hpp"

namespace sim {

inline cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

inline cudaError_t runtime_call(const char* function, const std::function<void(Machine&)>& body) {
  const auto status = static_cast<cudaError_t>(run_cuda_call(function, body));
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error() = status;
  return status;
}

}  // namespace sim
