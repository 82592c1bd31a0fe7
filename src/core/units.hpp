#pragma once

#include <chrono>
#include <cstddef>
#include <string_view>

namespace repliq::detail {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t gib = 1024 * mib;

constexpr std::size_t ceil_div(std::size_t value, std::size_t divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}
constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step * step;
}

/// Longer ones mean "never", and would overflow a clock.
inline constexpr std::chrono::milliseconds longest_duration = std::chrono::years(10);

/// Reads "500ms", "30s", "10min" or "1h". A bare number is in seconds.
std::chrono::milliseconds parse_duration(std::string_view text);

}  // namespace repliq::detail
