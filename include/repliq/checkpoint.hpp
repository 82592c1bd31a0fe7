#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include <repliq/array.hpp>
#include <repliq/export.hpp>
#include <repliq/report.hpp>
#include <repliq/snapshot.hpp>
#include <repliq/store.hpp>

// A checkpoint is a safetensors file, the index of a sharded set, or a folder that holds either.
namespace repliq {

struct CheckpointInfo {
  std::vector<std::filesystem::path> files;
  /// Sorted by name.
  std::vector<ArrayInfo> arrays;
  Metadata metadata;
  /// Where an index and its shards disagree in ways that do not stop a load.
  std::vector<std::string> warnings;
};

/// Reads and checks every header, and no array. Needs no context.
REPLIQ_API CheckpointInfo inspect(const std::filesystem::path& checkpoint);

struct LoadOptions {
  /// The rank that reads the files, and becomes the writer. No other rank needs to see them.
  int root = 0;
  /// Whether to drop the arrays and metadata that the checkpoint does not have.
  bool replace = false;
  /// Called on the root.
  Progress progress{};
};

/// Collective. Commits the checkpoint as one version and replicates it, reading and sending at the
/// same time. After an AgreedError, no rank has any of it.
REPLIQ_API SyncReport load(Store& store, const std::filesystem::path& checkpoint,
                           const LoadOptions& options = {});

struct SaveOptions {
  /// If not zero, the arrays are spread over shards of about this size, with an index beside them.
  std::size_t shard_bytes = 0;
  Progress progress{};
};

/// Writes this rank's replica to `path`, or to model.safetensors in it if it is a folder. Not
/// collective, though a lazy store first fetches what it lacks. Whenever it fails or is killed,
/// `path` holds the old checkpoint or the new one. Saves and loads of one path may overlap, and the
/// new files are open to nobody who could not read the old ones.
REPLIQ_API void save(const Snapshot& snapshot, const std::filesystem::path& path,
                     const SaveOptions& options = {});
inline void save(const Store& store, const std::filesystem::path& path,
                 const SaveOptions& options = {}) {
  save(store.snapshot(), path, options);
}

/// Collective. Syncs; then one rank per node saves, or every rank if `path` has "{rank}" in it.
/// Of nodes that share the folder, one saves. No file is replaced until all have been written.
REPLIQ_API void save_all(Store& store, const std::filesystem::path& path,
                         const SaveOptions& options = {});

}  // namespace repliq
