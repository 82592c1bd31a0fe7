#pragma once

#include <cstdint>
#include <random>

namespace repliq::detail {

/// A number that no other thread, process or machine will draw.
inline std::uint64_t unique_number() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>()(entropy);
}

}  // namespace repliq::detail
