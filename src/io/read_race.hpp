#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <mutex>

#include "core/units.hpp"

namespace repliq::detail {

/// Chooses between buffered and direct reads of one file, by timing both. Thread-safe.
///
/// Direct reads spare the kernel a copy and a page cache that it would soon have to evict, but they
/// get no readahead, and go to storage even for a cached file. So they get a trial only once a
/// trial of buffered reads has had to wait for storage, and the faster way then serves the rest.
class ReadRace {
 public:
  static constexpr std::size_t trial_bytes = 32 * mib;

  bool next_is_direct() const {
    const std::lock_guard lock(mutex_);
    const auto& [buffered, direct] = trials_;
    if (buffered.bytes < trial_bytes || direct_has_failed_) return false;
    return direct.bytes < trial_bytes || direct.rate() > buffered.rate();
  }

  /// `from_storage` is how many bytes the read caused the kernel to fetch.
  void note(bool is_direct, std::size_t bytes, std::size_t from_storage,
            std::chrono::duration<double> time) {
    const std::lock_guard lock(mutex_);
    Trial& trial = trials_[is_direct ? 1 : 0];
    if (trial.bytes >= trial_bytes) return;
    trial = {trial.bytes + bytes, trial.from_storage + from_storage, trial.seconds + time.count()};
    const bool was_cached = trial.bytes >= trial_bytes && trial.from_storage < trial.bytes / 2;
    if (!is_direct && was_cached) trial = {};
  }

  void rule_out_direct() {
    const std::lock_guard lock(mutex_);
    direct_has_failed_ = true;
  }

 private:
  struct Trial {
    std::size_t bytes = 0;
    std::size_t from_storage = 0;
    double seconds = 0;

    double rate() const { return static_cast<double>(bytes) / seconds; }
  };

  mutable std::mutex mutex_;
  std::array<Trial, 2> trials_;
  bool direct_has_failed_ = false;
};

}  // namespace repliq::detail
