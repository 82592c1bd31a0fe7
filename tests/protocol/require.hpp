#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace repliq::test {

inline void require(bool promise, const char* fault) {
  if (!promise) throw std::logic_error(fault);
}

/// How many seeds a simulation tries.
inline unsigned schedules() {
  const char* wanted = std::getenv("SCHEDULES");  // NOLINT(concurrency-mt-unsafe)
  return wanted != nullptr ? std::stoul(wanted) : 1000;
}

}  // namespace repliq::test
