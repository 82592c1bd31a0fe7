#include <map>
#include <string_view>

#include <cuda.h>

#include "sim/runtime_call.hpp"

using sim::Machine;

namespace {

CUresult driver_call(const char* function, const std::function<void(Machine&)>& body) {
  return static_cast<CUresult>(sim::run_cuda_call(function, body));
}

const void* as_pointer(CUdeviceptr address) {
  return reinterpret_cast<const void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// A handle holds its size, which is a multiple of the granularity, plus its GPU.
std::size_t size_of(CUmemGenericAllocationHandle handle) {
  return handle - handle % sim::mapping_granularity;
}

CUresult context_state(CUdevice gpu, unsigned* /*flags*/, int* active) {
  return driver_call("cuDevicePrimaryCtxGetState",
                     [&](Machine& machine) { *active = machine.contexts.contains(gpu) ? 1 : 0; });
}

CUresult set_context(CUcontext context) {
  return driver_call("cuCtxSetCurrent", [&](Machine& machine) {
    if (context != nullptr) machine.refuse(CUDA_ERROR_NOT_SUPPORTED, "contexts are not simulated");
    sim::current_gpu() = 0;
  });
}

// A context is its GPU's ordinal plus one.
CUresult get_context(CUcontext* context) {
  return driver_call("cuCtxGetCurrent", [&](Machine& machine) {
    const std::intptr_t gpu = machine.bind_current_gpu();
    *context = reinterpret_cast<CUcontext>(gpu + 1);  // NOLINT(performance-no-int-to-ptr)
  });
}

CUresult record_context(CUcontext context, CUevent event) {
  return driver_call("cuCtxRecordEvent", [&](Machine& machine) {
    sim::Event& record = machine.scheduler.event(event);
    if (record.gpu + 1 != reinterpret_cast<std::intptr_t>(context)) {
      machine.refuse(CUDA_ERROR_INVALID_HANDLE, "an event was recorded in another GPU's context");
    }
    if (machine.scheduler.is_capturing_on(record.gpu)) {
      machine.refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                     "a context's event has invalidated a graph capture");
    }
    record.recorded = machine.scheduler.everything_on(record.gpu);
  });
}

CUresult attribute(int* value, CUdevice_attribute /*which*/, CUdevice /*gpu*/) {
  return driver_call("cuDeviceGetAttribute",
                     [&](Machine& machine) { *value = machine.virtual_memory ? 1 : 0; });
}

CUresult granularity(std::size_t* bytes, const CUmemAllocationProp* /*kind*/,
                     CUmemAllocationGranularity_flags /*option*/) {
  return driver_call("cuMemGetAllocationGranularity",
                     [&](Machine&) { *bytes = sim::mapping_granularity; });
}

CUresult reserve(CUdeviceptr* start, std::size_t bytes, std::size_t /*alignment*/,
                 CUdeviceptr /*wish*/, unsigned long long /*flags*/) {
  return driver_call("cuMemAddressReserve", [&](Machine& machine) {
    *start = reinterpret_cast<CUdeviceptr>(
        machine.memory.add_region(sim::Region::Kind::reserved, bytes));
  });
}

CUresult unreserve(CUdeviceptr start, std::size_t /*bytes*/) {
  return driver_call("cuMemAddressFree", [&](Machine& machine) {
    machine.memory.remove_region(as_pointer(start), sim::Region::Kind::reserved);
  });
}

CUresult create(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                const CUmemAllocationProp* kind, unsigned long long /*flags*/) {
  return driver_call("cuMemCreate", [&](Machine& machine) {
    machine.require_no_launch_in_progress("cuMemCreate");
    if (bytes % sim::mapping_granularity != 0) {
      machine.refuse(CUDA_ERROR_INVALID_VALUE, "a size is not a multiple of the granularity");
    }
    if (bytes > sim::gpu_memory_bytes - machine.memory.bytes_in_use(kind->location.id)) {
      throw sim::Status{CUDA_ERROR_OUT_OF_MEMORY};
    }
    *handle = bytes + kind->location.id;
  });
}

CUresult release(CUmemGenericAllocationHandle /*handle*/) {
  return driver_call("cuMemRelease", [](Machine&) {});
}

CUresult map(CUdeviceptr start, std::size_t bytes, std::size_t offset,
             CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  return driver_call("cuMemMap", [&](Machine& machine) {
    if (offset != 0 || bytes != size_of(handle)) {
      machine.refuse(CUDA_ERROR_INVALID_VALUE, "part of an allocation was mapped");
    }
    machine.memory.map(as_pointer(start), bytes, static_cast<int>(handle - size_of(handle)));
  });
}

CUresult unmap(CUdeviceptr start, std::size_t bytes) {
  return driver_call("cuMemUnmap", [&](Machine& machine) {
    machine.require_no_launch_in_progress("cuMemUnmap");
    machine.memory.unmap(as_pointer(start), bytes);
  });
}

CUresult set_access(CUdeviceptr start, std::size_t /*bytes*/, const CUmemAccessDesc* grants,
                    std::size_t count) {
  return driver_call("cuMemSetAccess", [&](Machine& machine) {
    sim::Region::Mapping& mapping = machine.memory.mapping_at(as_pointer(start));
    for (std::size_t i = 0; i < count; ++i) {
      if (grants[i].location.id != mapping.gpu && !machine.peer_access) {
        machine.refuse(CUDA_ERROR_INVALID_DEVICE, "access was granted to a GPU that is no peer");
      }
      mapping.granted.insert(grants[i].location.id);
    }
  });
}

template <class Function>
void* entry(Function* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  return sim::runtime_call(__func__, [&](Machine& machine) {
    const std::map<std::string_view, void*> entries{
        {"cuDevicePrimaryCtxGetState", entry(context_state)},
        {"cuCtxSetCurrent", entry(set_context)},
        {"cuCtxGetCurrent", entry(get_context)},
        {"cuCtxRecordEvent", machine.context_events ? entry(record_context) : nullptr},
        {"cuDeviceGetAttribute", entry(attribute)},
        {"cuMemGetAllocationGranularity", entry(granularity)},
        {"cuMemAddressReserve", entry(reserve)},
        {"cuMemAddressFree", entry(unreserve)},
        {"cuMemCreate", entry(create)},
        {"cuMemRelease", entry(release)},
        {"cuMemMap", entry(map)},
        {"cuMemUnmap", entry(unmap)},
        {"cuMemSetAccess", entry(set_access)},
    };
    if (!entries.contains(symbol)) {
      machine.refuse(cudaErrorNotSupported, std::string(symbol) + " is not simulated");
    }
    *function = entries.at(symbol);
  });
}
