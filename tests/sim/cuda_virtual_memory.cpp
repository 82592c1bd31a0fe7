#include <span>
#include <vector>

#include <fcntl.h>
#include <sys/mman.h>

#include "core/unique_handle.hpp"
#include "sim/driver_call.hpp"

// The bytes of all of a process's allocations lie in one sparse file, which an importer opens
// through /proc. They go when their owner unmaps them, so an importer that is late reads zeros.
namespace sim {
namespace {

using repliq::detail::Descriptor;

struct Allocation {
  pid_t process;
  int file;
  off_t offset;
  std::size_t bytes;
  int gpu;
  bool is_shareable;
  /// A process may import its own, as two followers in it do.
  bool is_imported = false;
};

/// A handle is a position in this.
std::vector<Allocation>& allocations() {
  static auto* const all = new std::vector<Allocation>;  // Contexts may close during the exit.
  return *all;
}

int file_of_this_process() {
  static const int file = memfd_create("simulated GPUs", MFD_CLOEXEC);
  return file;
}

const void* as_pointer(CUdeviceptr address) {
  return reinterpret_cast<const void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

CUmemGenericAllocationHandle add(const Allocation& allocation) {
  allocations().push_back(allocation);
  return allocations().size() - 1;
}

CUresult granularity(std::size_t* bytes, const CUmemAllocationProp* /*kind*/,
                     CUmemAllocationGranularity_flags /*option*/) {
  return driver_call("cuMemGetAllocationGranularity",
                     [&](Machine&) { *bytes = mapping_granularity; });
}

CUresult reserve(CUdeviceptr* start, std::size_t bytes, std::size_t /*alignment*/,
                 CUdeviceptr /*wish*/, unsigned long long /*flags*/) {
  return driver_call("cuMemAddressReserve", [&](Machine& machine) {
    *start =
        reinterpret_cast<CUdeviceptr>(machine.memory.add_region(Region::Kind::reserved, bytes));
  });
}

CUresult unreserve(CUdeviceptr start, std::size_t /*bytes*/) {
  return driver_call("cuMemAddressFree", [&](Machine& machine) {
    machine.memory.remove_region(as_pointer(start), Region::Kind::reserved);
  });
}

CUresult create(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                const CUmemAllocationProp* kind, unsigned long long /*flags*/) {
  return driver_call("cuMemCreate", [&](Machine& machine) {
    machine.require_no_launch_in_progress("cuMemCreate");
    if (bytes % mapping_granularity != 0)
      machine.refuse(CUDA_ERROR_INVALID_VALUE, "a size is not a multiple of the granularity");
    const off_t end = lseek(file_of_this_process(), 0, SEEK_END);
    if (bytes > machine.memory.free_bytes(kind->location.id) ||
        ftruncate(file_of_this_process(), end + static_cast<off_t>(bytes)) != 0)
      throw Status{CUDA_ERROR_OUT_OF_MEMORY};
    *handle = add({getpid(), file_of_this_process(), end, bytes, kind->location.id,
                   kind->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR});
  });
}

CUresult release(CUmemGenericAllocationHandle /*handle*/) {
  return driver_call("cuMemRelease", [](Machine&) {});
}

CUresult map(CUdeviceptr start, std::size_t bytes, std::size_t offset,
             CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  return driver_call("cuMemMap", [&](Machine& machine) {
    machine.require_no_launch_in_progress("cuMemMap");
    const Allocation& allocation = allocations().at(handle);
    if (offset != 0 || bytes != allocation.bytes)
      machine.refuse(CUDA_ERROR_INVALID_VALUE, "part of an allocation was mapped");
    const std::string path =
        "/proc/" + std::to_string(allocation.process) + "/fd/" + std::to_string(allocation.file);
    const bool is_imported = allocation.is_imported;
    const Descriptor file(is_imported ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1);
    machine.memory.map(as_pointer(start), {bytes, allocation.gpu, {}, handle, is_imported},
                       is_imported ? file.get() : allocation.file, allocation.offset);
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
    Region::Mapping& mapping = machine.memory.mapping_at(as_pointer(start));
    if (mapping.is_imported && !machine.peer_access) throw Status{CUDA_ERROR_INVALID_DEVICE};
    for (const CUmemAccessDesc& grant : std::span(grants, count)) {
      if (grant.location.id != mapping.gpu && !machine.peer_access)
        machine.refuse(CUDA_ERROR_INVALID_DEVICE, "access was granted to a GPU that is no peer");
      mapping.granted.insert(grant.location.id);
      if (mapping.is_imported) mapping.gpu = grant.location.id;
    }
  });
}

CUresult address_range(CUdeviceptr* start, std::size_t* bytes, CUdeviceptr address) {
  return driver_call("cuMemGetAddressRange", [&](Machine& machine) {
    *bytes = machine.memory.mapping_at(as_pointer(address)).bytes;
    const auto& mappings = machine.memory.find(as_pointer(address))->mappings;
    *start = reinterpret_cast<CUdeviceptr>(
        std::prev(mappings.upper_bound(static_cast<const std::byte*>(as_pointer(address))))->first);
  });
}

CUresult retain(CUmemGenericAllocationHandle* handle, void* address) {
  return driver_call("cuMemRetainAllocationHandle", [&](Machine& machine) {
    *handle = machine.memory.mapping_at(address).handle;
    if (machine.memory.find(address)->kind != Region::Kind::reserved)
      throw Status{CUDA_ERROR_INVALID_VALUE};
  });
}

CUresult export_handle(void* descriptor, CUmemGenericAllocationHandle handle,
                       CUmemAllocationHandleType /*type*/, unsigned long long /*flags*/) {
  return driver_call("cuMemExportToShareableHandle", [&](Machine& machine) {
    const Allocation& allocation = allocations().at(handle);
    if (!allocation.is_shareable)
      machine.refuse(CUDA_ERROR_INVALID_VALUE, "memory was exported that was not made for it");
    const int file = *static_cast<int*>(descriptor) = memfd_create("piece", MFD_CLOEXEC);
    if (write(file, &allocation, sizeof allocation) < 0) throw Status{CUDA_ERROR_OPERATING_SYSTEM};
  });
}

CUresult import_handle(CUmemGenericAllocationHandle* handle, void* descriptor,
                       CUmemAllocationHandleType /*type*/) {
  return driver_call("cuMemImportFromShareableHandle", [&](Machine& machine) {
    Allocation allocation{};
    const auto file = static_cast<int>(reinterpret_cast<std::intptr_t>(descriptor));
    if (pread(file, &allocation, sizeof allocation, 0) != sizeof allocation)
      machine.refuse(CUDA_ERROR_INVALID_VALUE, "a descriptor of something else was imported");
    allocation.is_imported = true;
    *handle = add(allocation);
  });
}

}  // namespace

Entries virtual_memory_entries() {
  return {{"cuMemGetAllocationGranularity", entry(granularity)},
          {"cuMemAddressReserve", entry(reserve)},
          {"cuMemAddressFree", entry(unreserve)},
          {"cuMemCreate", entry(create)},
          {"cuMemRelease", entry(release)},
          {"cuMemMap", entry(map)},
          {"cuMemUnmap", entry(unmap)},
          {"cuMemSetAccess", entry(set_access)},
          {"cuMemGetAddressRange", entry(address_range)},
          {"cuMemRetainAllocationHandle", entry(retain)},
          {"cuMemExportToShareableHandle", entry(export_handle)},
          {"cuMemImportFromShareableHandle", entry(import_handle)}};
}

}  // namespace sim
