#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "model/version.hpp"

namespace repliq::detail {

/// The older versions of a lazy store that a rank could offer if the newest were lost with another
/// rank. It keeps the newest that it has had in full alive. Thread-safe.
class Fallbacks {
 public:
  void add(const VersionRef& version) {
    const std::lock_guard lock(mutex_);
    std::erase_if(known_, std::mem_fn(&std::weak_ptr<const Version>::expired));
    known_.push_back(version);
  }

  /// The version is no longer the head, and has no snapshot.
  void note_released(VersionRef version) {
    const auto is_here = [](const Revision* array) {
      return array->pack->filled_replica().has_value();
    };
    if (!std::ranges::all_of(stored_values(version->arrays.set_after(0)), is_here)) return;
    const std::lock_guard lock(mutex_);
    if (!whole_ || whole_->number() < version->number()) std::swap(whole_, version);
  }

  /// Those that are still alive, for whatever reason.
  std::vector<VersionRef> list() const {
    const std::lock_guard lock(mutex_);
    std::vector<VersionRef> alive;
    for (const auto& each : known_) {
      if (VersionRef version = each.lock()) alive.push_back(std::move(version));
    }
    return alive;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<const Version>> known_;
  VersionRef whole_;
};

}  // namespace repliq::detail
