#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "harness.hpp"

namespace bench {

/// Frees one of some live blocks and allocates another, over and over, with log-uniform sizes.
class Churn {
 public:
  Churn(std::size_t live_blocks, std::size_t steps, double least_bytes, double most_bytes)
      : live_blocks_(live_blocks) {
    std::mt19937_64 random(1);
    std::uniform_real_distribution<double> exponent(std::log(least_bytes), std::log(most_bytes));
    for (std::size_t step = 0; step < live_blocks + steps; ++step) {
      steps_.push_back(
          {static_cast<std::uint32_t>(step < live_blocks ? step : random() % live_blocks),
           static_cast<std::uint32_t>(std::exp(exponent(random)))});
    }
  }

  std::size_t steps() const { return steps_.size() - live_blocks_; }

  /// The first blocks are allocated now, and the last are freed with the contender.
  template <class Allocate, class Free>
  Contender with(const std::string& name, const Allocate& allocate, const Free& free) const {
    const std::shared_ptr<std::vector<Live>> live(new std::vector<Live>, [free](auto* blocks) {
      for (const Live& block : *blocks) free(block.start);
      delete blocks;
    });
    for (std::size_t i = 0; i < live_blocks_; ++i) {
      live->push_back({static_cast<std::byte*>(allocate(steps_[i].bytes)), steps_[i].bytes});
    }
    const auto run = [=, this] {
      for (std::size_t i = live_blocks_; i < steps_.size(); ++i) {
        Live& block = (*live)[steps_[i].block];
        free(block.start);
        block = {static_cast<std::byte*>(allocate(steps_[i].bytes)), steps_[i].bytes};
      }
    };
    return {name, run, [=] { require_apart(name, *live); }};
  }

 private:
  struct Step {
    std::uint32_t block;
    std::uint32_t bytes;
  };
  struct Live {
    std::byte* start;
    std::size_t bytes;

    auto operator<=>(const Live&) const = default;  // NOLINT(*-use-nullptr)
  };

  static void require_apart(const std::string& name, std::vector<Live> blocks) {
    std::sort(blocks.begin(), blocks.end());
    const std::byte* end = nullptr;
    for (const Live& block : blocks) {
      const bool aligned = reinterpret_cast<std::uintptr_t>(block.start) % 256 == 0;
      if (block.start == nullptr || block.start < end || !aligned) {
        require(false, "aligned blocks that do not overlap from " + name);
      }
      end = block.start + block.bytes;
    }
  }

  std::size_t live_blocks_;
  std::vector<Step> steps_;
};

}  // namespace bench
