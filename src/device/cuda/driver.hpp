#pragma once

#include <string_view>

#include <cudaTypedefs.h>

namespace repliq::detail {

/// The few driver calls that the runtime has no form of. They are looked up, not linked, so that
/// the library loads on a machine without a driver.
struct Driver {
  PFN_cuDevicePrimaryCtxGetState_v7000 context_state;
  PFN_cuCtxSetCurrent_v4000 set_context;
  PFN_cuCtxGetCurrent_v4000 get_context;
  /// Null in a driver from before CUDA 12.5.
  PFN_cuCtxRecordEvent_v12050 record_context;
  PFN_cuDeviceGetAttribute_v2000 attribute;
  PFN_cuMemGetAllocationGranularity_v10020 granularity;
  PFN_cuMemAddressReserve_v10020 reserve_addresses;
  PFN_cuMemAddressFree_v10020 free_addresses;
  PFN_cuMemCreate_v10020 create;
  PFN_cuMemRelease_v10020 release;
  PFN_cuMemMap_v10020 map;
  PFN_cuMemUnmap_v10020 unmap;
  PFN_cuMemSetAccess_v10020 set_access;
  PFN_cuMemGetAddressRange_v3020 address_range;
  PFN_cuMemRetainAllocationHandle_v11000 retain;
  PFN_cuMemExportToShareableHandle_v10020 export_handle;
  PFN_cuMemImportFromShareableHandle_v10020 import_handle;
};

/// Null if the driver lacks any other of them.
const Driver* driver() noexcept;

/// Throws an Error that names `call`.
void check(CUresult status, std::string_view call);

}  // namespace repliq::detail
