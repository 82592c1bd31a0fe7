#pragma once

#include <condition_variable>
#include <mutex>

namespace repliq::detail {

/// A driver allocation or free can wait for every GPU, so it would deadlock with a collective that
/// is launched on some GPUs only. This keeps the two apart.
class DriverGate {
 public:
  /// Held around a driver call. Waits while the gate is closed.
  class Pass {
   public:
    explicit Pass(DriverGate& gate) : gate_(gate) {
      std::unique_lock lock(gate_.mutex_);
      gate_.opened_.wait(lock, [&] { return gate_.closures_ == 0; });
      ++gate_.passes_;
    }
    ~Pass() {
      const std::lock_guard lock(gate_.mutex_);
      --gate_.passes_;
    }
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;

   private:
    DriverGate& gate_;
  };

  /// Held around a launch. It does not wait for the passes that are out, since their threads may
  /// be waiting for a collective that only the launcher's deadline can end.
  class Closure {
   public:
    explicit Closure(DriverGate& gate) : gate_(gate) {
      const std::lock_guard lock(gate_.mutex_);
      ++gate_.closures_;
    }
    ~Closure() {
      const std::lock_guard lock(gate_.mutex_);
      --gate_.closures_;
      gate_.opened_.notify_all();
    }
    Closure(const Closure&) = delete;
    Closure& operator=(const Closure&) = delete;

    bool drained() const {
      const std::lock_guard lock(gate_.mutex_);
      return gate_.passes_ == 0;
    }

   private:
    DriverGate& gate_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  int passes_ = 0;
  int closures_ = 0;
};

}  // namespace repliq::detail
