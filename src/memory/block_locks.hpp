#pragma once

#include <cstddef>
#include <map>
#include <mutex>

#include "core/unique_handle.hpp"

namespace repliq::detail {

/// The same file under a description of its own, which has none of the other's locks.
Descriptor reopen(int file);

/// Keeps blocks of a shared arena from reuse, through read locks on its file. Unlike the arena's
/// counters, they end with the last process that has their descriptor, however it dies. So they
/// serve between processes that outlive each other. Thread-safe.
class BlockLocks {
 public:
  explicit BlockLocks(int arena) : file_(reopen(arena)) {}

  /// A process that is given this has the locks too, until it closes it.
  int descriptor() const noexcept { return file_.get(); }
  /// A block may be locked several times, and is free after as many unlocks.
  void lock(std::size_t offset, std::size_t bytes);
  void unlock(std::size_t offset, std::size_t bytes) noexcept;

  /// For the arena's owner: whether anyone has a lock on the block at `offset`.
  static bool is_locked(int arena, std::size_t offset) noexcept;

 private:
  Descriptor file_;
  std::mutex mutex_;
  std::map<std::size_t, int> counts_;
};

}  // namespace repliq::detail
