#pragma once

#include <cuda_runtime_api.h>

inline constexpr int weight_count = 1 << 20;

/// The gradient of a loss that pulls every weight towards `target`.
void differentiate(float* gradients, const float* weights, float target, cudaStream_t stream);
void descend(float* weights, const float* gradients, cudaStream_t stream);
