#include "device/cuda/export.hpp"

#include <numeric>
#include <utility>

#include "core/fail.hpp"
#include "device/cuda/driver.hpp"
#include "device/cuda/runtime.hpp"

namespace repliq::detail {
namespace {

constexpr CUmemAllocationHandleType by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

const Driver& api() {
  if (driver() == nullptr) fail(ErrorCode::device, "the CUDA driver has no virtual memory");
  return *driver();
}

/// Addresses of this process's, at which it maps another's pieces.
class Import {
 public:
  Import(int ordinal, std::size_t bytes, SharedGate gate)
      : ordinal_(ordinal), bytes_(bytes), gate_(std::move(gate)) {
    check(api().reserve_addresses(&start_, bytes, 0, 0, 0), "cuMemAddressReserve");
  }
  ~Import() {
    if (cuda_is_unloading()) return;
    try {
      const DriverGate::Pass outside_launches(*gate_);
      const CurrentGpu gpu(ordinal_);
      for (const auto& [address, bytes] : mapped_) api().unmap(address, bytes);
      api().free_addresses(start_, bytes_);
    } catch (const std::exception&) {
      // The GPU has faulted, and the mappings go with the process.
    }
  }
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;

  std::byte* data() const { return reinterpret_cast<std::byte*>(start_); }  // NOLINT(*-int-to-ptr)

  void append(const Descriptor& piece, std::size_t bytes) {
    const DriverGate::Pass outside_launches(*gate_);
    const CUdeviceptr address =
        mapped_.empty() ? start_ : mapped_.back().first + mapped_.back().second;
    CUmemGenericAllocationHandle memory = 0;
    void* const shareable = reinterpret_cast<void*>(std::intptr_t{piece.get()});  // NOLINT(*-ptr)
    check(api().import_handle(&memory, shareable, by_descriptor), "cuMemImportFromShareableHandle");
    const CUresult status = api().map(address, bytes, 0, memory, 0);
    api().release(memory);  // The mapping keeps it.
    check(status, "cuMemMap");
    mapped_.emplace_back(address, bytes);
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, ordinal_},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(api().set_access(address, bytes, &access, 1), "cuMemSetAccess");
  }

 private:
  int ordinal_;
  std::size_t bytes_;
  SharedGate gate_;
  CUdeviceptr start_ = 0;
  std::vector<std::pair<CUdeviceptr, std::size_t>> mapped_;
};

}  // namespace

HeapPiece find_heap_piece(int ordinal, const std::byte* address) {
  const CurrentGpu gpu(ordinal);
  const auto inside = reinterpret_cast<CUdeviceptr>(address);
  CUdeviceptr start = 0;
  std::size_t bytes = 0;
  check(api().address_range(&start, &bytes, inside), "cuMemGetAddressRange");
  return {address - (inside - start), bytes};
}

Descriptor export_heap_piece(int ordinal, const HeapPiece& piece) {
  const CurrentGpu gpu(ordinal);
  CUmemGenericAllocationHandle memory = 0;
  check(api().retain(&memory, const_cast<std::byte*>(piece.start)), "cuMemRetainAllocationHandle");
  Descriptor file;
  const CUresult status = api().export_handle(file.out(), memory, by_descriptor, 0);
  api().release(memory);
  check(status, "cuMemExportToShareableHandle");
  return file;
}

std::shared_ptr<std::byte> import_heap_pieces(int ordinal, std::span<const std::uint64_t> sizes,
                                              FunctionRef<Descriptor()> next_piece,
                                              const SharedGate& gate) {
  const CurrentGpu gpu(ordinal);
  const auto import =
      std::make_shared<Import>(ordinal, std::reduce(sizes.begin(), sizes.end()), gate);
  for (const std::uint64_t bytes : sizes) import->append(next_piece(), bytes);
  return {import, import->data()};
}

}  // namespace repliq::detail
