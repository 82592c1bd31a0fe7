#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <thread>
#include <vector>

#include "core/function_ref.hpp"

namespace repliq::detail {

/// Runs `task` for each index below `count`, and then throws what the first to fail threw. Of the
/// `threads`, the caller's is one.
inline void parallel_for(std::size_t count, std::size_t threads,
                         FunctionRef<void(std::size_t)> task) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (std::size_t index = next++; index < count && !failed; index = next++) task(index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(work);
  } catch (const std::exception&) {
    // Fewer threads will do.
  }
  work();
  helpers.clear();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace repliq::detail
