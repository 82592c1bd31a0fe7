#pragma once

#include <array>
#include <cstddef>
#include <mutex>
#include <vector>

#include <repliq/memory.hpp>

#include "core/backoff.hpp"

namespace repliq::detail {

/// Totals of finished copies, for each place and direction. Thread-safe.
class BandwidthMeter {
 public:
  explicit BandwidthMeter(std::size_t places) : totals_(places) {}

  void add(std::size_t place, Direction direction, std::size_t bytes, Clock::duration time) {
    const std::lock_guard lock(mutex_);
    Bandwidth& total = totals_[place][static_cast<std::size_t>(direction)];
    total = {total.copies + 1, total.bytes + bytes, total.time + time};
  }
  Bandwidth read(std::size_t place, Direction direction) const {
    const std::lock_guard lock(mutex_);
    return totals_[place].at(static_cast<std::size_t>(direction));
  }
  void reset() {
    const std::lock_guard lock(mutex_);
    for (auto& directions : totals_) directions = {};
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::array<Bandwidth, 4>> totals_;
};

}  // namespace repliq::detail
