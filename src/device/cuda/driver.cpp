#include "device/cuda/driver.hpp"

#include <optional>

#include "core/fail.hpp"
#include "device/cuda/runtime.hpp"

namespace repliq::detail {
namespace {

template <class Function>
bool look_up(const char* name, Function& function, unsigned version_of_signature = 12000) {
  void* address = nullptr;
  const bool asked = succeeded(cudaGetDriverEntryPointByVersion(
      name, &address, version_of_signature, cudaEnableDefault, nullptr));
  function = reinterpret_cast<Function>(address);
  return asked && address != nullptr;
}

std::optional<Driver> load_driver() {
  Driver api{};
  const bool complete =
      look_up("cuDevicePrimaryCtxGetState", api.context_state) &&
      look_up("cuCtxSetCurrent", api.set_context) && look_up("cuCtxGetCurrent", api.get_context) &&
      look_up("cuDeviceGetAttribute", api.attribute) &&
      look_up("cuMemGetAllocationGranularity", api.granularity) &&
      look_up("cuMemAddressReserve", api.reserve_addresses) &&
      look_up("cuMemAddressFree", api.free_addresses) && look_up("cuMemCreate", api.create) &&
      look_up("cuMemRelease", api.release) && look_up("cuMemMap", api.map) &&
      look_up("cuMemUnmap", api.unmap) && look_up("cuMemSetAccess", api.set_access) &&
      look_up("cuMemGetAddressRange", api.address_range) &&
      look_up("cuMemRetainAllocationHandle", api.retain) &&
      look_up("cuMemExportToShareableHandle", api.export_handle) &&
      look_up("cuMemImportFromShareableHandle", api.import_handle);
  look_up("cuCtxRecordEvent", api.record_context, 12050);
  return complete ? std::optional(api) : std::nullopt;
}

}  // namespace

void check(CUresult status, std::string_view call) {
  if (status == CUDA_SUCCESS) return;
  fail(ErrorCode::device, "{} failed with driver error {}", call, static_cast<int>(status));
}

const Driver* driver() noexcept {
  static const std::optional<Driver> api = load_driver();
  return api ? &*api : nullptr;
}

}  // namespace repliq::detail
