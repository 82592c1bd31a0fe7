// A working copy in the application's own kernels, on its own stream. With a GPU for each rank:
//   mpirun -np 2 build/bin/example_06_cuda

#include <cmath>
#include <iostream>
#include <vector>

#include <repliq/repliq.hpp>

#include "kernels.hpp"

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

int main() try {
  repliq::Context context({.devices = "cuda"});
  const repliq::Device gpu = context.device(0);
  const repliq::DeviceScope scope(context, gpu);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

  repliq::Store store(context, "weights");
  const std::vector<float> initial(weight_count, 100);
  store.broadcast({{"w", repliq::Array::borrow(initial)}}, 0);
  const repliq::WorkingCopy parameters = store.checkout(gpu);
  const repliq::WorkingCopy gradients = parameters.zeros_like();

  // These addresses never change, so a CUDA graph could keep them.
  auto* weights = static_cast<float*>(parameters["w"].mutable_data());
  auto* slopes = static_cast<float*>(gradients["w"].mutable_data());
  for (int step = 0; step < 40; ++step) {
    differentiate(slopes, weights, static_cast<float>(context.rank() + 1), stream);
    repliq::average(gradients, 1, stream);  // After that kernel.
    descend(weights, slopes, stream);
    check(cudaGetLastError());
  }
  if (context.rank() == store.writer()) parameters.commit(store, stream);
  store.sync();

  const repliq::Array result = context.memory().clone(store.get("w"), repliq::Device{});
  const double learnt = result.values<float>().back();
  const double mean_target = (context.ranks() + 1) / 2.0;
  std::cout << "rank " << context.rank() << " learnt " << learnt << " for " << mean_target << '\n';
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));
  return std::abs(learnt - mean_target) < 1e-3 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
