#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include <sys/resource.h>

namespace repliq::detail {

struct ReturnGrant {
  void operator()(std::atomic<std::size_t>* granted) const noexcept { --*granted; }
};

/// The right to keep one file open for longer than a read or a write needs it.
using DescriptorGrant = std::unique_ptr<std::atomic<std::size_t>, ReturnGrant>;

/// Null once all loads and saves together keep a quarter of the descriptors that the process may
/// have, so that a checkpoint of many shards leaves the rest to the application.
inline DescriptorGrant ask_for_descriptor() {
  static std::atomic<std::size_t> granted = 0;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const std::size_t earlier = granted++;
  DescriptorGrant grant(&granted);
  return earlier < limit.rlim_cur / 4 ? std::move(grant) : nullptr;
}

}  // namespace repliq::detail
