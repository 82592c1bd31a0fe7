#pragma once

#include <chrono>
#include <set>
#include <string>

#include "core/function_ref.hpp"
#include "io/file.hpp"

namespace repliq::detail {

/// One save's turn to replace a checkpoint, among all threads and processes. Loads take no turn.
///
/// It is a lock on a hidden file, which exists only while it is held or if its holder was killed.
/// The file lists the shards that the holder may leave without an index, for the next one to
/// remove.
class SaveLock {
 public:
  /// Calls `waiting` now and then while another save has the turn, for `patience` at most.
  SaveLock(const Path& checkpoint, std::chrono::milliseconds patience, FunctionRef<void()> waiting);
  SaveLock(const SaveLock&) = delete;
  SaveLock& operator=(const SaveLock&) = delete;
  ~SaveLock();

  /// Call it before the shards take their names or lose their index.
  void note_shards(const std::set<std::string>& names);
  /// Those noted by this holder, and by any that was killed before it.
  const std::set<std::string>& noted_shards() const noexcept { return noted_; }

 private:
  bool try_lock();

  Path path_;
  Descriptor file_;
  std::set<std::string> noted_;
};

}  // namespace repliq::detail
