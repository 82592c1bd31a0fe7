#include "comm/nccl_transport.hpp"

namespace repliq::detail {

NcclOutcome make_nccl_transport(Call& /*call*/, const NcclTransportSetup& /*setup*/) {
  return {nullptr, "repliq was built without NCCL"};
}

}  // namespace repliq::detail
