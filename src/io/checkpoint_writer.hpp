#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <repliq/checkpoint.hpp>

#include "core/function_ref.hpp"
#include "io/staged_file.hpp"

namespace repliq::detail {

/// The path of the checkpoint that a save to `path` writes. Makes its folder.
Path prepare_destination(const Path& path);

/// A checkpoint that is written and on the disk, but whose files have no names yet.
///
/// One rename or removal is what makes it the checkpoint at its path. For that, new shards never
/// take the names of files that exist.
class StagedCheckpoint {
 public:
  /// The snapshot must be resident on the thread's current device.
  StagedCheckpoint(const Snapshot& snapshot, Path destination, SaveOptions options);
  /// Calls `waiting` now and then while another save is publishing there.
  void publish(FunctionRef<void()> waiting);

 private:
  void write_file(const Path& path, std::span<const ArrayInfo> arrays);
  /// Chooses names that are free now, and writes an index of them unless it has.
  void name_shards();
  void take_names();

  const Snapshot& snapshot_;
  SaveOptions options_;
  Path path_;
  std::vector<ArrayInfo> arrays_;
  /// The arrays of each file.
  std::vector<std::span<const ArrayInfo>> parts_;
  /// New files stay private until they get the old checkpoint's permissions.
  bool replaces_;
  std::size_t total_bytes_ = 0;
  std::size_t written_bytes_ = 0;
  std::deque<StagedFile> files_;
  std::vector<std::string> shard_names_;
  std::optional<StagedFile> index_;
};

}  // namespace repliq::detail
