#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "core/spin_lock.hpp"
#include "model/version.hpp"

namespace repliq::detail {

/// The newest version of a store on this rank. Readers are spread over several locks, so that they
/// seldom meet, and a new version takes them all.
class Head {
 public:
  explicit Head(std::string_view store_name)
      : version_(std::make_shared<Version>(
            Version{.arrays = {}, .store_name = std::make_shared<std::string>(store_name)})) {}

  /// Calls `look`, which must be quick, while the version cannot change.
  template <class Look>
  auto read(Look look) const {
    // Threads' stacks lie far apart, and an address is cheaper than any thread-local variable.
    const auto stack = reinterpret_cast<std::uintptr_t>(&look) >> 16;
    const std::lock_guard lock(shards_[stack * 0x9e3779b97f4a7c15 >> 61].lock);
    return look(version_);
  }
  VersionRef get() const {
    return read([](const VersionRef& version) { return version; });
  }

  std::uint64_t number() const noexcept { return number_.load(std::memory_order_acquire); }

  void set(VersionRef version) noexcept {
    const std::lock_guard waiters(mutex_);
    for (Shard& shard : shards_) shard.lock.lock();
    version_.swap(version);  // The old one is freed after the locks have gone.
    if (version_) number_.store(version_->number(), std::memory_order_release);
    for (Shard& shard : shards_) shard.lock.unlock();
    changed_.notify_all();
  }
  bool wait_for(std::uint64_t number, std::chrono::milliseconds timeout) const {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, timeout, [&] { return number_ >= number; });
  }

 private:
  struct alignas(64) Shard {
    SpinLock lock;
  };

  mutable std::array<Shard, 8> shards_;
  VersionRef version_;
  std::atomic<std::uint64_t> number_ = 0;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
};

}  // namespace repliq::detail
