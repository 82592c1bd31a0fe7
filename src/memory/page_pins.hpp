#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "device/backend.hpp"

namespace repliq::detail {

/// The huge pages of a shared arena that this process has pinned for its GPUs. Thread-safe.
///
/// Pinning is slower than the copy that it is for, so a page stays pinned for the next version that
/// comes to lie there. But a pin holds the physical page, and once the arena's owner has given that
/// back, a GPU would go on reading the old one. So the owner counts, in shared memory, how often it
/// has given each page back.
class PagePins {
 public:
  /// The size of those counters, for each page.
  static constexpr std::size_t bytes_per_page = 2 * sizeof(std::uint32_t);

  /// `pages` is a writable mapping of the arena.
  PagePins(std::byte* pages, std::uint32_t* counters) : pages_(pages), counters_(counters) {}

  /// Returns the address at which kernels can use those bytes, which the caller must be holding.
  std::byte* pin(Backend& backend, std::size_t offset, std::size_t bytes);
  /// For the owner, before it gives whole pages back.
  void retire(std::size_t offset, std::size_t bytes) noexcept;
  /// Lets go of the pages that the owner has given back, which frees them.
  void unpin_retired() noexcept;

 private:
  struct Pin {
    std::uint32_t generation;
    std::shared_ptr<void> registration;
  };

  /// The first counter is the sum of all.
  std::atomic_ref<std::uint32_t> retirements() const noexcept {
    return std::atomic_ref(counters_[0]);
  }
  std::atomic_ref<std::uint32_t> generation(std::size_t page) const noexcept {
    return std::atomic_ref(counters_[page + 1]);
  }

  std::byte* pages_;
  std::uint32_t* counters_;
  std::mutex mutex_;
  std::map<std::size_t, Pin> pins_;
  std::uint32_t retirements_seen_ = 0;
};

}  // namespace repliq::detail
