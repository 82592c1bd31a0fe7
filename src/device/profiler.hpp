#pragma once

#include <cstdint>
#include <string_view>

// NVTX ranges, which cost a few nanoseconds unless a profiler is attached. Defined in cuda/, or in
// no_cuda.cpp in a build without the toolkit.
namespace repliq::detail {

std::uint64_t begin_profiler_range(std::string_view name) noexcept;
void end_profiler_range(std::uint64_t range) noexcept;

}  // namespace repliq::detail
