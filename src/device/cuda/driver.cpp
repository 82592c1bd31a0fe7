#include "device/cuda/driver.hpp"

#include <optional>

#include "device/cuda/runtime.hpp"

namespace repliq::detail {
namespace {

template <class Function>
bool look_up(const char* name, Function& function) {
  constexpr unsigned version_of_signatures = 12000;
  void* address = nullptr;
  const bool asked = succeeded(cudaGetDriverEntryPointByVersion(
      name, &address, version_of_signatures, cudaEnableDefault, nullptr));
  function = reinterpret_cast<Function>(address);
  return asked && address != nullptr;
}

std::optional<Driver> load_driver() {
  Driver api{};
  const bool complete =
      look_up("cuDevicePrimaryCtxGetState", api.context_state) &&
      look_up("cuCtxSetCurrent", api.set_context) &&
      look_up("cuDeviceGetAttribute", api.attribute) &&
      look_up("cuMemGetAllocationGranularity", api.granularity) &&
      look_up("cuMemAddressReserve", api.reserve_addresses) &&
      look_up("cuMemAddressFree", api.free_addresses) && look_up("cuMemCreate", api.create) &&
      look_up("cuMemRelease", api.release) && look_up("cuMemMap", api.map) &&
      look_up("cuMemUnmap", api.unmap) && look_up("cuMemSetAccess", api.set_access);
  return complete ? std::optional(api) : std::nullopt;
}

}  // namespace

const Driver* driver() noexcept {
  static const std::optional<Driver> api = load_driver();
  return api ? &*api : nullptr;
}

}  // namespace repliq::detail
