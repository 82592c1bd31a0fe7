#include "device/profiler.hpp"

#include <array>

#include <nvtx3/nvToolsExt.h>

namespace repliq::detail {
namespace {

/// Null without a profiler.
nvtxDomainHandle_t nvtx_domain() {
  static auto* const domain = nvtxDomainCreateA("repliq");
  return domain;
}

}  // namespace

std::uint64_t begin_profiler_range(std::string_view name) noexcept {
  if (nvtx_domain() == nullptr) return 0;
  std::array<char, 256> text{};
  name.copy(text.data(), text.size() - 1);
  nvtxEventAttributes_t range{};
  range.version = NVTX_VERSION;
  range.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = text.data();
  return nvtxDomainRangeStartEx(nvtx_domain(), &range);
}

void end_profiler_range(std::uint64_t range) noexcept {
  if (nvtx_domain() != nullptr) nvtxDomainRangeEnd(nvtx_domain(), range);
}

}  // namespace repliq::detail
