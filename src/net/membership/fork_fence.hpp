#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/forks.hpp"

namespace repliq::detail {

/// Lets a forked child, which has no heartbeats of its own, ask through its parent whether a
/// majority still has that in the job. They share one page of memory, and no lock.
class ForkFence {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  ForkFence();

  bool is_in_child() const noexcept { return home_.is_forked(); }
  /// For a child: whether a majority has vouched for the parent at or after `since`. It gives up on
  /// a parent that has shown no sign of life for `patience`.
  bool is_vouched_for(TimePoint since, std::chrono::milliseconds patience) const;

  // For the parent.

  /// A sign of life. Returns the time for which a child awaits a majority's word, if one does.
  std::optional<TimePoint> poll() noexcept;
  void vouch(TimePoint since) noexcept { page_->vouched = since; }
  /// All members are closing, so the word holds for good.
  void wind_up() noexcept { vouch(TimePoint::max()); }
  /// No more word will come.
  void note_out() noexcept { page_->is_out = true; }

 private:
  struct Page {
    std::atomic<TimePoint> asked{};
    std::atomic<TimePoint> vouched{};
    std::atomic<std::uint64_t> polls = 0;
    std::atomic<bool> is_out = false;
  };
  struct Unmap {
    void operator()(Page* page) const noexcept;
  };

  std::unique_ptr<Page, Unmap> page_;
  HomeProcess home_;
};

}  // namespace repliq::detail
