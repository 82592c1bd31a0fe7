#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <repliq/device.hpp>

namespace repliq::detail {

/// Something that holds memory which nobody is using.
class Reclaimable {
 public:
  virtual ~Reclaimable() = default;
  /// Lets go of it, without waiting for a stream. Any thread may call it, in any allocation.
  virtual void purge() = 0;
  /// The same, for a device or a host that has run out.
  virtual void give_way_to(Device /*needy*/) { purge(); }
};

/// All that a context can take memory back from when it runs out.
class Reclaimers {
 public:
  void add(std::weak_ptr<Reclaimable> holder) {
    const std::lock_guard lock(mutex_);
    std::erase_if(holders_, [](const auto& known) { return known.expired(); });
    holders_.push_back(std::move(holder));
  }

  /// The newest first, since they hand their memory to the allocators, which are the oldest.
  void purge(std::optional<Device> needy = {}) const {
    std::unique_lock lock(mutex_);
    const std::vector<std::weak_ptr<Reclaimable>> newest_first(holders_.rbegin(), holders_.rend());
    lock.unlock();
    for (const auto& known : newest_first) {
      if (const auto holder = known.lock()) needy ? holder->give_way_to(*needy) : holder->purge();
    }
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<Reclaimable>> holders_;
};

}  // namespace repliq::detail
