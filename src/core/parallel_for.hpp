#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>

#include "core/function_ref.hpp"
#include "core/thread_pool.hpp"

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
  if (const std::size_t workers = std::min(threads, count); workers > 1) {
    const std::deque<Task> helpers = start_helpers(workers - 1, std::ref(work));
    work();
  } else {
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace repliq::detail
