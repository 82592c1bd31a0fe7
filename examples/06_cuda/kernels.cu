#include "kernels.hpp"

namespace {

constexpr int threads = 256;
constexpr int blocks = weight_count / threads;

__global__ void differentiate_one(float* gradients, const float* weights, float target) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  gradients[i] = weights[i] - target;
}

__global__ void descend_one(float* weights, const float* gradients) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  weights[i] -= 0.5F * gradients[i];
}

}  // namespace

void differentiate(float* gradients, const float* weights, float target, cudaStream_t stream) {
  differentiate_one<<<blocks, threads, 0, stream>>>(gradients, weights, target);
}

void descend(float* weights, const float* gradients, cudaStream_t stream) {
  descend_one<<<blocks, threads, 0, stream>>>(weights, gradients);
}
