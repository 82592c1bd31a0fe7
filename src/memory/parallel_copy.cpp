#include "memory/parallel_copy.hpp"

#include <algorithm>

#include "core/parallel_for.hpp"
#include "core/units.hpp"
#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

/// Enough to be worth waking a thread.
constexpr std::size_t part_bytes = mib;

}  // namespace

void ParallelCopy::add(std::byte* target, ConstBytes source) {
  for (std::size_t at = 0; at < source.size(); at += part_bytes)
    parts_.push_back({target + at, source.subspan(at, std::min(part_bytes, source.size() - at))});
  bytes_ += source.size();
}

void ParallelCopy::run(int threads) const {
  parallel_for(parts_.size(), std::min<std::size_t>(threads, bytes_ / part_bytes),
               [&](std::size_t index) { copy_bytes(parts_[index].target, parts_[index].source); });
}

}  // namespace repliq::detail
