#include <cstring>

#include <fcntl.h>
#include <sys/mman.h>

#include "core/unique_handle.hpp"
#include "sim/runtime_call.hpp"

using repliq::detail::Descriptor;
using sim::Machine;
using sim::Region;
using sim::runtime_call;

namespace {

/// An exported allocation's shadow moves to a nameless file, which others open through /proc.
struct Handle {
  pid_t process;
  int file;
  std::size_t bytes;
};

void map_shadow(Region& region, const void* start, int file) {
  void* shadow = const_cast<char*>(static_cast<const char*>(start)) + region.shadow_offset;
  if (mmap(shadow, region.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) ==
      MAP_FAILED) {
    throw sim::Status{cudaErrorMapBufferObjectFailed};
  }
}

}  // namespace

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* result, void* start) {
  return runtime_call(__func__, [&](Machine& machine) {
    Region* region = machine.memory.find(start);
    if (region == nullptr || region->kind != Region::Kind::device ||
        !region->mappings.contains(static_cast<std::byte*>(start))) {
      machine.refuse(cudaErrorInvalidValue,
                     "only a whole allocation from cudaMalloc can be exported");
    }
    region->file = std::make_shared<Descriptor>(memfd_create("simulated GPU", MFD_CLOEXEC));
    if (ftruncate(region->file->get(), static_cast<off_t>(region->bytes)) != 0)
      throw sim::Status{cudaErrorMemoryAllocation};
    map_shadow(*region, start, region->file->get());
    const Handle handle{getpid(), region->file->get(), region->bytes};
    std::memcpy(result->reserved, &handle, sizeof handle);
  });
}

cudaError_t cudaIpcOpenMemHandle(void** start, cudaIpcMemHandle_t given, unsigned /*flags*/) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.require_no_launch_in_progress("cudaIpcOpenMemHandle");
    Handle handle{};
    std::memcpy(&handle, given.reserved, sizeof handle);
    if (handle.process == getpid())
      machine.refuse(cudaErrorInvalidValue, "a process opened its own memory");
    if (!machine.peer_access) throw sim::Status{cudaErrorPeerAccessUnsupported};
    const std::string path =
        "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
    if (!file) throw sim::Status{cudaErrorMapBufferObjectFailed};
    *start = machine.memory.add_region(Region::Kind::imported, handle.bytes);
    machine.memory.map(*start, handle.bytes, machine.bind_current_gpu());
    map_shadow(*machine.memory.find(*start), *start, file.get());
  });
}

cudaError_t cudaIpcCloseMemHandle(void* start) {
  return runtime_call(__func__, [&](Machine& machine) {
    machine.memory.remove_region(start, Region::Kind::imported);
  });
}
