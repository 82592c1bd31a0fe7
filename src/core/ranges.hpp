#pragma once

#include <span>
#include <string>

#include <fmt/core.h>

// Inline, as the command uses these too.
namespace repliq::detail {

/// Such as "0-3, 6", from numbers in ascending order.
inline std::string as_ranges(std::span<const int> numbers, const char* separator = ", ") {
  std::string text;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += fmt::format("{}{}", first > 0 ? separator : "", numbers[first]);
    if (last > first) text += fmt::format("-{}", numbers[last]);
  }
  return text;
}

/// "rank 2" or "ranks 0-3, 6".
inline std::string name_ranks(std::span<const int> ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + as_ranges(ranks);
}

}  // namespace repliq::detail
