#include "sim/driver_call.hpp"
#include "sim/runtime_call.hpp"

using sim::driver_call;
using sim::entry;
using sim::Machine;

namespace {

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

}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  return sim::runtime_call(__func__, [&](Machine& machine) {
    sim::Entries entries{
        {"cuDevicePrimaryCtxGetState", entry(context_state)},
        {"cuCtxSetCurrent", entry(set_context)},
        {"cuCtxGetCurrent", entry(get_context)},
        {"cuCtxRecordEvent", machine.context_events ? entry(record_context) : nullptr},
        {"cuDeviceGetAttribute", entry(attribute)},
    };
    entries.merge(sim::virtual_memory_entries());
    if (!entries.contains(symbol)) {
      machine.refuse(cudaErrorNotSupported, std::string(symbol) + " is not simulated");
    }
    *function = entries.at(symbol);
  });
}
