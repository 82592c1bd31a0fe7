#pragma once

#include <cstddef>
#include <vector>

#include "device/backend.hpp"

namespace repliq::detail {

/// Copies within the host, shared among threads, as one core cannot fill the memory's bandwidth.
class ParallelCopy {
 public:
  void add(std::byte* target, ConstBytes source);
  /// On up to `threads`, of which the caller's is one.
  void run(int threads) const;

 private:
  struct Part {
    std::byte* target;
    ConstBytes source;
  };

  std::vector<Part> parts_;
  std::size_t bytes_ = 0;
};

}  // namespace repliq::detail
