#pragma once

#include <cstddef>
#include <vector>

#include "core/combination.hpp"

namespace repliq::detail {

/// Collects the operands of a Combination. It keeps its memory from one to the next.
class WeightedSum {
 public:
  void clear() noexcept {
    sources_.clear();
    weights_.clear();
    targets_.clear();
  }
  /// At weight zero it is left out, since it may hold anything, even NaN.
  void add_source(const std::byte* source, double weight) {
    if (weight == 0) return;
    sources_.push_back(source);
    weights_.push_back(weight);
  }
  void add_target(std::byte* target) { targets_.push_back(target); }

  Combination job(DType from, DType to, std::size_t elements) const {
    return {from,
            to,
            static_cast<std::int64_t>(elements),
            static_cast<int>(sources_.size()),
            static_cast<int>(targets_.size()),
            sources_.data(),
            weights_.data(),
            targets_.data()};
  }

 private:
  std::vector<const std::byte*> sources_;
  std::vector<double> weights_;
  std::vector<std::byte*> targets_;
};

}  // namespace repliq::detail
