#include <cstring>
#include <utility>

#include "sim/runtime_call.hpp"

using sim::Machine;
using sim::runtime_call;
using sim::Status;

cudaError_t cudaGetLastError() { return std::exchange(sim::last_error(), cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    default:
      return "simulated error";
  }
}

cudaError_t cudaDriverGetVersion(int* version) {
  return runtime_call(__func__, [&](Machine& machine) { *version = machine.driver_version; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call(__func__, [&](Machine& machine) {
    if (machine.driver_version / 1000 < CUDART_VERSION / 1000)
      throw Status{cudaErrorInsufficientDriver};
    if (machine.gpus == 0) throw Status{cudaErrorNoDevice};
    *count = machine.gpus;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.check_gpu(device);
    *prop = {};
    std::string("simulated GPU").copy(prop->name, sizeof prop->name);
    prop->uuid.bytes[15] = static_cast<char>(machine.visible_gpus[device] + 1);
    prop->totalGlobalMem = machine.memory.gpu_bytes;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call(__func__, [&](Machine&) { *device = sim::current_gpu(); });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.check_gpu(device);
    sim::current_gpu() = device;
    machine.bind_current_gpu();
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.check_gpu(device);
    machine.check_gpu(peer);
    *can_access = machine.peer_access && device != peer ? 1 : 0;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.check_gpu(peer);
    const int gpu = machine.bind_current_gpu();
    if (!machine.peer_access || peer == gpu) throw Status{cudaErrorInvalidDevice};
    if (!machine.enabled_peers.emplace(gpu, peer).second) {
      throw Status{cudaErrorPeerAccessAlreadyEnabled};
    }
  });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call(__func__, [](Machine& machine) {
    const sim::Point point = machine.scheduler.everything_on(machine.bind_current_gpu());
    machine.scheduler.wait(point);
    sim::Scheduler::observe(point);
  });
}
