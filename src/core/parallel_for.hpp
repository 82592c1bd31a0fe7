#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

#include "core/function_ref.hpp"

namespace repliq::detail {

/// Runs `task`, which must not throw, for each index below `count`. Of the `threads`, the caller's
/// is one.
inline void parallel_for(std::size_t count, std::size_t threads,
                         FunctionRef<void(std::size_t)> task) noexcept {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < count; index = next++) task(index);
  };
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(work);
  } catch (const std::exception&) {
    // Fewer threads will do.
  }
  work();
}

}  // namespace repliq::detail
