#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "core/fail.hpp"
#include "model/pack.hpp"

namespace repliq::detail {

/// The packs that this rank still has, so that other ranks can name them. Thread-safe.
class PackDirectory {
 public:
  void add(const std::shared_ptr<Pack>& pack) {
    const std::lock_guard lock(mutex_);
    if (packs_.size() >= next_sweep_) {
      std::erase_if(packs_, [](const auto& entry) { return entry.second.expired(); });
      next_sweep_ = 2 * packs_.size() + 64;
    }
    packs_[pack->id] = pack;
  }

  void remove(std::uint64_t id) {
    const std::lock_guard lock(mutex_);
    packs_.erase(id);
  }

  Packs all() const {
    const std::lock_guard lock(mutex_);
    Packs alive;
    for (const auto& [id, known] : packs_) {
      if (auto pack = known.lock()) alive.push_back(std::move(pack));
    }
    return alive;
  }
  /// Null if it has gone.
  std::shared_ptr<Pack> find(std::uint64_t id) const {
    const std::lock_guard lock(mutex_);
    const auto entry = packs_.find(id);
    return entry == packs_.end() ? nullptr : entry->second.lock();
  }
  std::shared_ptr<Pack> at(std::uint64_t id) const {
    std::shared_ptr<Pack> pack = find(id);
    if (!pack)
      fail(ErrorCode::transport, "a manifest refers to bytes that this rank does not have");
    return pack;
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::weak_ptr<Pack>> packs_;
  std::size_t next_sweep_ = 64;
};

}  // namespace repliq::detail
