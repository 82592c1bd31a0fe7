#include "device/backend.hpp"

#include "core/fail.hpp"

namespace repliq::detail {
namespace {

thread_local std::vector<std::pair<const Backend*, std::size_t>> chosen_devices;

}  // namespace

void Backend::reject_foreign(Device device) const {
  reject("{} is not a device of this context, which has {} of kind {}", to_string(device),
         devices_.size(), is_host() ? "host" : "cuda");
}

const Device& Backend::current_device() const noexcept {
  for (std::size_t i = chosen_devices.size(); i-- > 0;) {
    if (chosen_devices[i].first == this) return devices_[chosen_devices[i].second];
  }
  return devices_.front();
}

void Backend::push_current_device(std::size_t index) const {
  chosen_devices.emplace_back(this, index);
}

void Backend::pop_current_device() const noexcept {
  for (auto choice = chosen_devices.end(); choice != chosen_devices.begin();) {
    if ((--choice)->first == this) return static_cast<void>(chosen_devices.erase(choice));
  }
}

void Backend::refuse_capture(Queue queue) {
  if (!capturing(queue)) return;
  reject(
      "a stream of {} is being captured into a CUDA graph, whose replays repliq cannot follow; "
      "make this call before the capture",
      to_string(queue.device));
}

Event record_or_never(Backend& backend, Queue queue) noexcept {
  try {
    return backend.record(queue);
  } catch (const std::exception&) {
    return never();
  }
}

}  // namespace repliq::detail
