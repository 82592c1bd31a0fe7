#include "group/nccl_transport.hpp"
#include "group/nccl_version.hpp"

namespace repliq::detail {

int nccl_version() { return 0; }

NcclOutcome make_nccl_transport(Call& /*call*/, const NcclTransportSetup& /*setup*/) {
  return {nullptr, "repliq was built without NCCL"};
}

void wait_for_nccl_teardown() noexcept {}

}  // namespace repliq::detail
