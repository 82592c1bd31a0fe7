#include <cstring>
#include <memory>
#include <vector>

#include "sim/runtime_call.hpp"

using sim::Machine;
using sim::Region;
using sim::runtime_call;
using sim::Use;

namespace {

cudaError_t allocate(const char* function, void** pointer, std::size_t bytes, Region::Kind kind) {
  return runtime_call(function, [&](Machine& machine) {
    machine.require_no_launch_in_progress(function);
    const int gpu = machine.bind_current_gpu();
    if (bytes >
        (kind == Region::Kind::pinned ? sim::usual_gpu_bytes : machine.memory.free_bytes(gpu))) {
      throw sim::Status{cudaErrorMemoryAllocation};
    }
    *pointer = machine.memory.add_region(kind, bytes);
    machine.memory.map(*pointer, {bytes, gpu});
  });
}

/// It blocks, which finds deadlocks, but orders nothing, which finds early frees.
cudaError_t release(const char* function, void* pointer, Region::Kind kind) {
  return runtime_call(function, [&](Machine& machine) {
    if (pointer == nullptr) return;
    machine.require_no_launch_in_progress(function);
    machine.drain_for_a_free();
    machine.memory.remove_region(pointer, kind);
  });
}

/// Pinned memory is read and written as late as possible. A pageable source is read at once, and a
/// pageable target blocks the host.
void copy(Machine& machine, void* target, const void* source, std::size_t bytes,
          cudaStream_t handle, const char* what) {
  if (bytes == 0) return;
  sim::Stream& stream = machine.scheduler.stream(handle);
  const auto* from = static_cast<const std::byte*>(source);
  auto* to = static_cast<std::byte*>(target);
  if (from < to + bytes && to < from + bytes) machine.violation("a copy overlaps itself");

  std::shared_ptr<std::vector<std::byte>> staged;
  if (machine.memory.find(source) != nullptr) {
    from = machine.memory.claim(stream, source, bytes, Use::read, what);
  } else {
    staged = std::make_shared<std::vector<std::byte>>(from, from + bytes);
    from = staged->data();
  }
  const bool pageable_target = machine.memory.find(target) == nullptr;
  if (!pageable_target) to = machine.memory.claim(stream, target, bytes, Use::write, what);
  machine.scheduler.enqueue(stream, [to, from, bytes, staged] {
    std::memcpy(to, from, bytes);
    return true;
  });
  if (pageable_target) {
    const sim::Point point = stream.tail;
    machine.scheduler.wait(point);
    sim::Scheduler::observe(point);
  }
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, std::size_t bytes) {
  return allocate(__func__, pointer, bytes, Region::Kind::device);
}

cudaError_t cudaHostAlloc(void** pointer, std::size_t bytes, unsigned /*flags*/) {
  return allocate(__func__, pointer, bytes, Region::Kind::pinned);
}

cudaError_t cudaFree(void* pointer) { return release(__func__, pointer, Region::Kind::device); }

cudaError_t cudaFreeHost(void* pointer) { return release(__func__, pointer, Region::Kind::pinned); }

cudaError_t cudaHostRegister(void* pointer, std::size_t bytes, unsigned /*flags*/) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.require_no_launch_in_progress("cudaHostRegister");
    machine.memory.register_pages(pointer, bytes);
  });
}

cudaError_t cudaHostUnregister(void* pointer) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.require_no_launch_in_progress("cudaHostUnregister");
    machine.drain_for_a_free();
    machine.memory.unregister_pages(pointer);
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.check_gpu(gpu);
    if (attribute != cudaDevAttrCanUseHostPointerForRegisteredMem)
      machine.refuse(cudaErrorNotSupported, "that attribute is not simulated");
    *value = 1;
  });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return runtime_call(__func__, [&](Machine& machine) {
    *total = machine.memory.gpu_bytes;
    *free = machine.memory.free_bytes(machine.bind_current_gpu());
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  return runtime_call(__func__, [&](Machine& machine) {
    const auto on_gpu = [&](const void* address) {
      const Region* region = machine.memory.find(address);
      if (region == nullptr || region->is_on_host()) return false;
      machine.memory.require_reachable(machine.scheduler.stream(stream).gpu, address, bytes,
                                       "a copy");
      return true;
    };
    const int actual = (on_gpu(source) ? 2 : 0) + (on_gpu(target) ? 1 : 0);
    if (kind != cudaMemcpyDefault && kind != actual) machine.violation("a copy has the wrong kind");
    copy(machine, target, source, bytes, stream, "a copy");
  });
}

cudaError_t cudaMemcpyPeerAsync(void* target, int target_gpu, const void* source, int source_gpu,
                                std::size_t bytes, cudaStream_t stream) {
  return runtime_call(__func__, [&](Machine& machine) {
    if (machine.memory.mapping_at(target).gpu != target_gpu ||
        machine.memory.mapping_at(source).gpu != source_gpu) {
      machine.refuse(cudaErrorInvalidValue, "a peer copy names the wrong GPU");
    }
    copy(machine, target, source, bytes, stream, "a peer copy");
  });
}

cudaError_t cudaMemsetAsync(void* target, int value, std::size_t bytes, cudaStream_t handle) {
  return runtime_call(__func__, [&](Machine& machine) {
    sim::Stream& stream = machine.scheduler.stream(handle);
    machine.memory.require_reachable(stream.gpu, target, bytes, "a memset");
    std::byte* to = machine.memory.claim(stream, target, bytes, Use::write, "a memset");
    machine.scheduler.enqueue(stream, [=] {
      std::memset(to, value, bytes);
      return true;
    });
  });
}

// A pool that keeps nothing, so that a benchmark's baseline can be checked.

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int gpu) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.check_gpu(gpu);
    *pool = nullptr;
  });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*which*/,
                                    void* /*value*/) {
  return runtime_call(__func__, [](Machine&) {});
}

cudaError_t cudaMallocAsync(void** pointer, std::size_t bytes, cudaStream_t /*stream*/) {
  return allocate(__func__, pointer, bytes, Region::Kind::device);
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t /*stream*/) {
  return release(__func__, pointer, Region::Kind::device);
}
