#include "device/backend.hpp"

#include "core/fail.hpp"

namespace repliq::detail {

std::size_t Backend::index_of(Device device) const {
  const auto index = static_cast<std::size_t>(device.index());
  if (index >= devices_.size() || devices_[index] != device) {
    reject("{} is not a device of this context, which has {} of kind {}", to_string(device),
           devices_.size(), is_host() ? "host" : "cuda");
  }
  return index;
}

Event record_or_never(Backend& backend, Queue queue) noexcept {
  try {
    return backend.record(queue);
  } catch (const std::exception&) {
    return never();
  }
}

}  // namespace repliq::detail
