#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "model/version.hpp"

namespace repliq::detail {

/// Packs that someone wants on some of this rank's devices. The progress thread fills it, and any
/// thread may wait for it.
class FetchOrder {
 public:
  /// `pin` makes their owners keep the packs meanwhile.
  FetchOrder(VersionRef pin, Packs packs, std::vector<std::size_t> replicas, bool urgent)
      : replicas(std::move(replicas)),
        urgent(urgent),
        version(pin ? pin->number() : 0),
        pin_(std::move(pin)),
        packs_(std::move(packs)),
        remaining_(packs_.size()) {}

  const std::vector<std::size_t> replicas;
  const bool urgent;
  const std::uint64_t version;

  Packs take_packs() { return std::move(packs_); }
  /// Counts one pack as done, or as failed with `error`.
  void settle(std::exception_ptr error) {
    VersionRef pin;
    const std::lock_guard lock(mutex_);
    if (!error_) error_ = std::move(error);
    if (--remaining_ > 0) return;
    pin = std::move(pin_);
    settled_.notify_all();
  }

  bool wait_for(std::chrono::milliseconds time) const {
    std::unique_lock lock(mutex_);
    return remaining_ == 0 ||
           (time.count() > 0 && settled_.wait_for(lock, time, [&] { return remaining_ == 0; }));
  }
  /// These two are for one that is settled.
  bool has_failed() const noexcept { return error_ != nullptr; }
  void throw_if_failed() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable settled_;
  VersionRef pin_;
  Packs packs_;
  std::size_t remaining_;
  std::exception_ptr error_;
};

}  // namespace repliq::detail
