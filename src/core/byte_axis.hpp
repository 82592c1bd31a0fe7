#pragma once

#include <cstdint>

#include "core/host_device.hpp"

namespace repliq::detail {

/// One axis of a strided array, with its stride in bytes. Device code can include this.
struct ByteAxis {
  std::int64_t count;
  std::int64_t stride;
};

/// Leaves the quotient in `value`, and returns the remainder. A GPU divides in software, and much
/// faster in 32 bits, which suffice for nearly every array.
REPLIQ_HOST_DEVICE inline std::uint64_t divide(std::uint64_t& value, std::uint64_t divisor) {
  const std::uint64_t given = value;
  value = (given | divisor) >> 32 == 0
              ? static_cast<std::uint32_t>(given) / static_cast<std::uint32_t>(divisor)
              : given / divisor;
  return given - value * divisor;
}

}  // namespace repliq::detail
