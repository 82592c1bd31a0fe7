#pragma once

#include <cstddef>
#include <deque>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <repliq/checkpoint.hpp>

#include "io/file.hpp"

namespace repliq::detail {

/// A checkpoint that is written and on the disk, but under hidden names.
///
/// One rename or removal is what makes it the checkpoint at its path. For that, new shards never
/// take the names of those that they replace.
class StagedCheckpoint {
 public:
  /// The snapshot must be resident on the thread's current device.
  StagedCheckpoint(const Snapshot& snapshot, const Path& path, SaveOptions options);
  void publish();

 private:
  void write_shards(std::span<const std::span<const ArrayInfo>> shards,
                    const std::set<std::string>& old_shards, const Path& index_path);
  void write_file(const Path& path, std::span<const ArrayInfo> arrays);

  const Snapshot& snapshot_;
  SaveOptions options_;
  Path path_;
  std::size_t total_bytes_ = 0;
  std::size_t written_bytes_ = 0;
  /// In the order in which they take their names.
  std::deque<StagedFile> files_;
  /// The old checkpoint's files, to remove afterwards in this order.
  std::vector<Path> outdated_;
};

}  // namespace repliq::detail
