#include "memory/parallel_copy.hpp"

#include <algorithm>
#include <atomic>
#include <thread>

#include "core/units.hpp"
#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

/// Enough to be worth the start of a thread.
constexpr std::size_t part_bytes = 4 * mib;

}  // namespace

void ParallelCopy::add(std::byte* target, ConstBytes source) {
  for (std::size_t at = 0; at < source.size(); at += part_bytes)
    parts_.push_back({target + at, source.subspan(at, std::min(part_bytes, source.size() - at))});
  bytes_ += source.size();
}

void ParallelCopy::run(int threads) const noexcept {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < parts_.size(); index = next++)
      copy_bytes(parts_[index].target, parts_[index].source);
  };
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < std::min<std::size_t>(threads, bytes_ / part_bytes))
      helpers.emplace_back(work);
  } catch (const std::exception&) {
    // Fewer threads will do.
  }
  work();
}

}  // namespace repliq::detail
