#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

namespace repliq::detail {

/// Short runs from all over some values, each starting at an element.
class Sample {
 public:
  explicit Sample(std::span<const std::byte> values) {
    const std::size_t stride = std::max(values.size() / runs / 8 * 8, run_bytes);
    for (std::size_t start = 0; start < values.size() && size_ < bytes_.size(); start += stride) {
      // Evenly spaced runs could all fall in the same columns of a matrix.
      const std::size_t slack =
          std::min(stride, values.size() - start) - std::min(run_bytes, values.size() - start);
      const std::size_t at = start + size_ / run_bytes * 2654435761U % (slack / 8 + 1) * 8;
      const std::size_t run = std::min(run_bytes, values.size() - at);
      std::memcpy(bytes_.data() + size_, values.data() + at, run);
      size_ += run;
    }
  }

  std::span<const std::byte> bytes() const noexcept { return {bytes_.data(), size_}; }

  static constexpr std::size_t most_bytes = 8192;

 private:
  static constexpr std::size_t runs = 32;
  static constexpr std::size_t run_bytes = most_bytes / runs;

  alignas(8) std::array<std::byte, most_bytes> bytes_{};
  std::size_t size_ = 0;
};

}  // namespace repliq::detail
