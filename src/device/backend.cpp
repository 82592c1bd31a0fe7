#include "device/backend.hpp"

#include "core/fail.hpp"

namespace repliq::detail {

void Backend::reject_foreign(Device device) const {
  reject("{} is not a device of this context, which has {} of kind {}", to_string(device),
         devices_.size(), is_host() ? "host" : "cuda");
}

Event record_or_never(Backend& backend, Queue queue) noexcept {
  try {
    return backend.record(queue);
  } catch (const std::exception&) {
    return never();
  }
}

}  // namespace repliq::detail
