#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <repliq/context.hpp>

namespace repliq {

/// One slot of any type for each of a rank's devices. Nothing propagates between slots or ranks.
/// Any thread may use it while the context lives. Calls without a device use the current one.
template <class T>
class DeviceLocal {
 public:
  explicit DeviceLocal(const Context& context)
      : context_(&context), slots_(context.devices().size()) {}

  /// Null while the slot is empty. The value outlives a later set or clear.
  std::shared_ptr<T> get() const { return get(context_->current_device()); }
  std::shared_ptr<T> get(Device device) const {
    Slot& chosen = slot(device);
    const std::lock_guard lock(chosen.mutex);
    return chosen.value;
  }

  void set(T value) { set(context_->current_device(), std::move(value)); }
  void set(Device device, T value) { emplace(device, std::move(value)); }
  template <class... Args>
  std::shared_ptr<T> emplace(Device device, Args&&... args) {
    auto value = std::make_shared<T>(std::forward<Args>(args)...);
    replace(device, value);
    return value;
  }

  void clear() { clear(context_->current_device()); }
  void clear(Device device) { replace(device, nullptr); }

 private:
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<T> value;
  };

  Slot& slot(Device device) const { return slots_[context_->index_of(device)]; }

  // The old value is destroyed outside the lock, so its destructor may use this object.
  void replace(Device device, std::shared_ptr<T> value) {
    Slot& chosen = slot(device);
    const std::lock_guard lock(chosen.mutex);
    chosen.value.swap(value);
  }

  const Context* context_;
  mutable std::vector<Slot> slots_;
};

}  // namespace repliq
