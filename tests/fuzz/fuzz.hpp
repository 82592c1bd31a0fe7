#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "device/host/host_backend.hpp"
#include "memory/pools.hpp"

namespace repliq::fuzz {

/// Each fuzzer defines this. It may throw an Error, and nothing else.
void run(std::string_view input);

inline void require(bool holds, const char* claim) {
  if (holds) return;
  static_cast<void>(std::fprintf(stderr, "it is not so that %s\n", claim));
  std::abort();
}

/// Each block is malloc's, so that the sanitizer sees its bounds.
inline const std::shared_ptr<detail::Pools>& pools() {
  static const auto pools = [] {
    detail::Settings settings;
    settings.allocator = AllocatorMode::direct;
    return std::make_shared<detail::Pools>(detail::make_host_backend(1), nullptr, settings,
                                           detail::Log(0, LogLevel::off));
  }();
  return pools;
}

}  // namespace repliq::fuzz
