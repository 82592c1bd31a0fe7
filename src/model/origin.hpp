#pragma once

#include <cstdint>

#include "device/backend.hpp"

namespace repliq::detail {

/// Bytes that can be read while they are being sent, such as a file's.
class Origin {
 public:
  virtual ~Origin() = default;
  /// Fills `out`, or throws. Several threads may call it at once.
  virtual void read(std::uint64_t position, Bytes out) const = 0;
};

}  // namespace repliq::detail
