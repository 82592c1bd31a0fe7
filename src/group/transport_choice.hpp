#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>

#include "core/units.hpp"

namespace repliq::detail {

/// Chooses for a push between nodes whether NCCL carries it raw, or the endpoint as steps. The two
/// may use different networks, so it compares the times of whole pushes. It reads no clock.
class TransportChoice {
 public:
  /// Whether NCCL has proved so slow that steps could beat it, as on Ethernet.
  bool wants_bases() const {
    return by_nccl_.size() >= 2 && best_of(by_nccl_) > 1 / fastest_coding;
  }
  /// For a push that has bases.
  bool codes() const {
    if (!wants_bases() || coded_.size() < 2) return wants_bases();
    // The slower way gets a turn once that costs a hundredth of the time since its last.
    const bool is_due = bytes_since_ * std::min(best_of(coded_), best_of(by_nccl_)) >=
                        100 * last_bytes_ * std::max(best_of(coded_), best_of(by_nccl_));
    return coding_wins() != is_due;
  }

  void note_push(bool coded, std::size_t bytes, double seconds) {
    if (bytes < least_timed_bytes) return;
    last_bytes_ = static_cast<double>(bytes);
    bytes_since_ = coded == coding_wins() ? bytes_since_ + last_bytes_ : 0;
    std::deque<double>& costs = coded ? coded_ : by_nccl_;
    costs.push_back(seconds / last_bytes_);
    if (costs.size() > 3) costs.pop_front();
  }

  /// A shorter push says more of latency than of either rate, and stays with NCCL.
  static constexpr std::size_t least_timed_bytes = 16 * mib;

 private:
  /// In bytes per second, about what several cores reach with the sparsest steps.
  static constexpr double fastest_coding = 10e9;

  /// Whatever disturbs a push slows it.
  static double best_of(const std::deque<double>& costs) { return std::ranges::min(costs); }
  bool coding_wins() const {
    return !coded_.empty() && !by_nccl_.empty() && best_of(coded_) < 0.8 * best_of(by_nccl_);
  }

  // What the last few pushes of either kind took, in seconds per byte.
  std::deque<double> by_nccl_;
  std::deque<double> coded_;
  double last_bytes_ = 0;
  /// Those that have gone the faster way since a push took the slower.
  double bytes_since_ = 0;
};

}  // namespace repliq::detail
