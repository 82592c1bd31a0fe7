#pragma once

#include <cstdint>

namespace repliq::detail {

/// One axis of a strided array, with its stride in bytes. Device code can include this.
struct ByteAxis {
  std::int64_t count;
  std::int64_t stride;
};

}  // namespace repliq::detail
