#pragma once

#include <bit>
#include <cstdint>
#include <random>
#include <vector>

namespace repliq::test {

/// Gaussian weights in fp32, which move as Adam moves them: each by about the rate.
class Weights {
 public:
  explicit Weights(std::size_t count) : master_(count) {
    for (float& weight : master_) weight = 0.1F * draw();
  }

  void step(float rate) {
    for (float& weight : master_) weight += 0.5F * rate * draw();
  }
  const std::vector<float>& fp32() const { return master_; }
  std::vector<std::uint16_t> bf16() const {
    std::vector<std::uint16_t> halves(master_.size());
    for (std::size_t at = 0; at < halves.size(); ++at)
      halves[at] = (std::bit_cast<std::uint32_t>(master_[at]) + 0x8000) >> 16;
    return halves;
  }

 private:
  /// Nearly normal, from the sum of three uniform numbers.
  float draw() {
    const std::uint64_t bits = random_();
    const auto sum = static_cast<float>((bits & 0x1fffff) + (bits >> 21 & 0x1fffff) + (bits >> 43));
    return sum / (1 << 20) - 3;
  }

  std::mt19937_64 random_{1};
  std::vector<float> master_;
};

}  // namespace repliq::test
