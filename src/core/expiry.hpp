#pragma once

#include <atomic>
#include <string>

namespace repliq::detail {

/// Says whether memory that can go before its arrays do has gone. Any thread may ask.
class Expiry {
 public:
  bool expired() const noexcept { return expired_.load(std::memory_order_acquire); }
  /// Ends a sentence such as "F32[3] ...".
  virtual std::string cause() const = 0;

 protected:
  ~Expiry() = default;
  /// Says whether this was the first call.
  bool mark_expired() noexcept { return !expired_.exchange(true, std::memory_order_acq_rel); }

 private:
  std::atomic<bool> expired_ = false;
};

}  // namespace repliq::detail
