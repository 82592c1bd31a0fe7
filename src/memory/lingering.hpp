#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "device/event.hpp"
#include "memory/reclaimers.hpp"

namespace repliq::detail {

/// Keeps the owners of memory that no allocator of ours manages, while queued GPU work may still
/// use it. Thread-safe.
class Lingering final : public Reclaimable {
 public:
  /// Waits for that work.
  ~Lingering() override;

  void add(std::shared_ptr<const void> owner, std::vector<Event> work);
  /// Lets go of the owners whose work is done.
  void purge() noexcept override;

 private:
  std::mutex mutex_;
  std::atomic<bool> any_ = false;
  std::list<std::pair<std::shared_ptr<const void>, std::vector<Event>>> owners_;
};

}  // namespace repliq::detail
