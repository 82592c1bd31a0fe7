#include "device/cuda/upstreams.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/units.hpp"
#include "device/cuda/driver.hpp"
#include "device/cuda/runtime.hpp"
#include "device/host/pages.hpp"

namespace repliq::detail {
namespace {

/// Makes every driver allocation and free on the right GPU, and outside a collective's launch.
class GpuUpstream : public Upstream {
 public:
  GpuUpstream(int ordinal, SharedGate gate) : ordinal_(ordinal), gate_(std::move(gate)) {}

  std::byte* map(std::byte* at, std::size_t bytes) final {
    const DriverGate::Pass outside_launches(*gate_);
    const CurrentGpu gpu(ordinal_);
    return acquire(at, bytes);
  }
  void unmap(std::byte* at, std::size_t bytes) noexcept final {
    if (cuda_is_unloading()) return;
    try {
      const DriverGate::Pass outside_launches(*gate_);
      const CurrentGpu gpu(ordinal_);
      release(at, bytes);
    } catch (const std::exception&) {
      // The GPU has faulted, and its memory goes with the process.
    }
  }

 protected:
  int ordinal() const { return ordinal_; }

 private:
  virtual std::byte* acquire(std::byte* at, std::size_t bytes) = 0;
  virtual void release(std::byte* at, std::size_t bytes) = 0;

  int ordinal_;
  SharedGate gate_;
};

/// Separate allocations from the runtime, on the GPU or pinned.
class RuntimeMemory final : public GpuUpstream {
 public:
  RuntimeMemory(int ordinal, SharedGate gate, bool pinned, bool direct)
      : GpuUpstream(ordinal, std::move(gate)), pinned_(pinned), direct_(direct) {}

  std::span<std::byte> reserve() override { return {}; }
  std::size_t granularity() const override { return direct_ ? 1 : 2 * mib; }
  std::size_t available() const override {
    return pinned_ ? available_host_bytes() : GpuUpstream::available();
  }

 private:
  std::byte* acquire(std::byte* /*at*/, std::size_t bytes) override {
    void* memory = nullptr;
    const cudaError_t status =
        pinned_ ? cudaHostAlloc(&memory, bytes, cudaHostAllocPortable) : cudaMalloc(&memory, bytes);
    if (!succeeded(status) && status == cudaErrorMemoryAllocation) return nullptr;
    check(status, pinned_ ? "cudaHostAlloc" : "cudaMalloc");
    return static_cast<std::byte*>(memory);
  }
  void release(std::byte* at, std::size_t /*bytes*/) override {
    succeeded(pinned_ ? cudaFreeHost(at) : cudaFree(at));
  }

  bool pinned_;
  bool direct_;
};

class VirtualMemory final : public GpuUpstream {
 public:
  VirtualMemory(const Driver& api, int ordinal, const std::vector<int>& peers, SharedGate gate)
      : GpuUpstream(ordinal, std::move(gate)), api_(api) {
    kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind_.location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal};
    // Lets a network card read and write this memory for NCCL.
    int rdma = 0;
    api_.attribute(&rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, ordinal);
    kind_.allocFlags.gpuDirectRDMACapable = rdma != 0 ? 1 : 0;
    // Lets the node's other ranks map it.
    int shareable = 0;
    api_.attribute(&shareable, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                   ordinal);
    if (shareable != 0) kind_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    check(api_.granularity(&granularity_, &kind_, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "cuMemGetAllocationGranularity");

    access_.push_back({kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    for (const int peer : peers) {
      access_.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, peer}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    }
  }
  ~VirtualMemory() override {
    if (base_ != 0 && !cuda_is_unloading()) api_.free_addresses(base_, reserved_bytes_);
  }
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;

  std::span<std::byte> reserve() override {
    const CurrentGpu gpu(ordinal());
    reserved_bytes_ = round_up(4 * free_and_total_bytes(ordinal()).second,
                               granularity_);  // Leaves room for holes.
    check(api_.reserve_addresses(&base_, reserved_bytes_, granularity_, 0, 0),
          "cuMemAddressReserve");
    return {reinterpret_cast<std::byte*>(base_), reserved_bytes_};  // NOLINT(*-no-int-to-ptr)
  }
  std::size_t granularity() const override { return granularity_; }
  // Each piece costs four driver calls, and one live block keeps a whole piece.
  std::size_t largest_piece() const override { return round_up(32 * mib, granularity_); }
  // A request that cannot succeed would otherwise take the whole GPU from NCCL for a while.
  std::size_t available() const override { return free_and_total_bytes(ordinal()).first; }

 private:
  std::byte* acquire(std::byte* at, std::size_t bytes) override {
    CUmemGenericAllocationHandle memory = 0;
    CUresult status = api_.create(&memory, bytes, &kind_, 0);
    const auto address = reinterpret_cast<CUdeviceptr>(at);
    if (status == CUDA_SUCCESS) {
      status = api_.map(address, bytes, 0, memory, 0);
      api_.release(memory);  // The mapping keeps it.
    }
    if (status == CUDA_SUCCESS) {
      status = api_.set_access(address, bytes, access_.data(), access_.size());
      if (status != CUDA_SUCCESS) api_.unmap(address, bytes);
    }
    if (status == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(status, "mapping GPU memory");
    return at;
  }
  void release(std::byte* at, std::size_t bytes) override {
    api_.unmap(reinterpret_cast<CUdeviceptr>(at), bytes);
  }

  const Driver& api_;
  CUmemAllocationProp kind_{};
  std::vector<CUmemAccessDesc> access_;
  std::size_t granularity_ = 0;
  CUdeviceptr base_ = 0;
  std::size_t reserved_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Upstream> make_gpu_memory(int ordinal, const std::vector<int>& peers,
                                          SharedGate gate, bool direct) {
  int offered = 0;
  const Driver* api = driver();
  if (api != nullptr && !direct) {
    api->attribute(&offered, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, ordinal);
  }
  if (offered == 0) return std::make_unique<RuntimeMemory>(ordinal, std::move(gate), false, direct);
  return std::make_unique<VirtualMemory>(*api, ordinal, peers, std::move(gate));
}

std::unique_ptr<Upstream> make_pinned_memory(int ordinal, SharedGate gate, bool direct) {
  return std::make_unique<RuntimeMemory>(ordinal, std::move(gate), true, direct);
}

std::shared_ptr<void> register_pages(std::span<std::byte> pages, int ordinal, SharedGate gate) {
  {
    const DriverGate::Pass outside_launches(*gate);
    const CurrentGpu gpu(ordinal);
    const cudaError_t status = cudaHostRegister(pages.data(), pages.size(),
                                                cudaHostRegisterPortable | cudaHostRegisterMapped);
    if (!succeeded(status) && status == cudaErrorMemoryAllocation)
      throw OutOfMemory("out of memory on the host: the CUDA driver cannot pin any more of it");
    check(status, "cudaHostRegister");
  }
  return {pages.data(), [ordinal, gate = std::move(gate)](void* start) {
            if (cuda_is_unloading()) return;
            try {
              const DriverGate::Pass outside_launches(*gate);
              const CurrentGpu gpu(ordinal);
              succeeded(cudaHostUnregister(start));
            } catch (const std::exception&) {
              // The GPU has faulted, and the pages go with the process.
            }
          }};
}

}  // namespace repliq::detail
