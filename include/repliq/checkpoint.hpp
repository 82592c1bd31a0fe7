#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <repliq/array.hpp>
#include <repliq/export.hpp>
#include <repliq/report.hpp>
#include <repliq/snapshot.hpp>
#include <repliq/store.hpp>

// A checkpoint is a safetensors file, the index of a sharded set, or a folder that holds either.
namespace repliq {

namespace detail {
class Loader;
}  // namespace detail

struct CheckpointInfo {
  std::vector<std::filesystem::path> files;
  /// Sorted by name.
  std::vector<ArrayInfo> arrays;
  Metadata metadata;
  /// Where an index and its shards disagree in ways that do not stop a load.
  std::vector<std::string> warnings;
  /// Empty unless the files are shards.
  std::filesystem::path index{};
};

/// Reads and checks every header, and no array. Needs no context.
REPLIQ_API CheckpointInfo inspect(const std::filesystem::path& checkpoint);

struct LoadOptions {
  /// The rank that finds the files, and becomes the writer. No other rank needs to see them.
  int root = 0;
  /// Whether to drop the arrays and metadata that the checkpoint does not have.
  bool replace = false;
  /// Called on the root.
  Progress progress{};
  /// Whether the arrays go to the GPUs at once. Otherwise they wait in host memory, once for each
  /// node, until they are pulled or read. Only the root's choice counts, here and below.
  bool on_devices = false;
  /// Whether the other ranks that see the very same files read a part each, for an immediate store.
  bool striped = true;
};

/// Collective. Commits the checkpoint as one version and replicates it, reading and sending at the
/// same time. After an AgreedError, no rank has any of it.
REPLIQ_API SyncReport load(Store& store, const std::filesystem::path& checkpoint,
                           const LoadOptions& options = {});

/// A checkpoint that stays open, so that it can pass through a store in parts which all belong to
/// one version of it. A save that takes its files away, as one on another host can, is an error.
class REPLIQ_API Checkpoint {
 public:
  /// Collective. The root checks every header.
  Checkpoint(const Context& context, const std::filesystem::path& path,
             const LoadOptions& options = {});

  /// In the order in which they lie in the files. Every rank has the same list.
  const std::vector<ArrayInfo>& arrays() const noexcept { return arrays_; }
  /// Collective. As repliq::load, for only the arrays that the root names.
  SyncReport load(Store& store, const std::vector<std::string>& names) const;

 private:
  std::shared_ptr<detail::ContextState> context_;
  std::shared_ptr<detail::Loader> loader_;
  std::vector<ArrayInfo> arrays_;
};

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
REPLIQ_API void save(const Store& store, const std::filesystem::path& path,
                     const SaveOptions& options = {});

/// Collective. Syncs; then one rank per node saves, or every rank if `path` has "{rank}" in it.
/// Of nodes that share the folder, one saves. No file is replaced until all have been written.
REPLIQ_API void save_all(Store& store, const std::filesystem::path& path,
                         const SaveOptions& options = {});

}  // namespace repliq
