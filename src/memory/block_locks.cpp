#include "memory/block_locks.hpp"

#include <fcntl.h>

#include "core/fail.hpp"
#include "memory/block.hpp"

namespace repliq::detail {
namespace {

/// Whole blocks, since the kernel merges the locks of neighbours, and searches the rest one by one.
struct flock lock_of(short type, std::size_t offset, std::size_t bytes) {
  return {type, SEEK_SET, static_cast<off_t>(offset),
          static_cast<off_t>(round_up(bytes, block_alignment)), 0};
}

}  // namespace

Descriptor reopen(int file) {
  Descriptor fresh(open(fmt::format("/proc/self/fd/{}", file).c_str(), O_RDWR | O_CLOEXEC));
  if (!fresh) fail(ErrorCode::other, "cannot open shared memory anew: {}", system_error_text());
  return fresh;
}

void BlockLocks::lock(std::size_t offset, std::size_t bytes) {
  const std::lock_guard guard(mutex_);
  struct flock range = lock_of(F_RDLCK, offset, bytes);
  if (fcntl(file_.get(), F_OFD_SETLK, &range) != 0)
    fail(ErrorCode::other, "cannot lock shared memory: {}", system_error_text());
  ++counts_[offset];
}

void BlockLocks::unlock(std::size_t offset, std::size_t bytes) noexcept {
  const std::lock_guard guard(mutex_);
  const auto count = counts_.find(offset);
  if (--count->second > 0) return;
  counts_.erase(count);
  struct flock range = lock_of(F_UNLCK, offset, bytes);
  fcntl(file_.get(), F_OFD_SETLK, &range);
}

bool BlockLocks::is_locked(int arena, std::size_t offset) noexcept {
  struct flock range = lock_of(F_WRLCK, offset, 1);
  return fcntl(arena, F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

}  // namespace repliq::detail
