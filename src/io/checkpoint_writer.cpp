#include "io/checkpoint_writer.hpp"

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

#include "api/access.hpp"
#include "io/header.hpp"
#include "io/layout.hpp"
#include "io/save_lock.hpp"
#include "io/shard_index.hpp"
#include "memory/staging.hpp"
#include "model/version.hpp"
#include "replication/portions.hpp"
#include "replication/replicator.hpp"

namespace repliq::detail {
namespace {

namespace fs = std::filesystem;

std::vector<std::span<const ArrayInfo>> split(std::span<const ArrayInfo> arrays,
                                              std::size_t limit) {
  std::vector<std::span<const ArrayInfo>> shards;
  std::size_t first = 0;
  std::size_t bytes = 0;
  for (std::size_t i = 0; limit > 0 && i < arrays.size(); ++i) {
    if (bytes > 0 && bytes + arrays[i].bytes > limit) {
      shards.push_back(arrays.subspan(first, i - first));
      first = i;
      bytes = 0;
    }
    bytes += arrays[i].bytes;
  }
  shards.push_back(arrays.subspan(first));
  return shards;
}

void remove_old_file(const Path& file) {
  std::error_code error;
  fs::remove(file, error);
  if (error) fail_file(file, "cannot remove this part of the old checkpoint: {}", error.message());
}

/// Removes those of `shards` that bear the checkpoint's name, unless some index still names them.
void remove_unindexed(const Path& checkpoint, std::set<std::string> shards) {
  std::erase_if(shards, [&](const std::string& name) { return !is_shard_of(checkpoint, name); });
  if (shards.empty()) return;
  for (const auto& [index, files] : indexes_in(folder_of(checkpoint))) {
    for (const std::string& name : files) shards.erase(name);
  }
  for (const std::string& name : shards) remove_old_file(checkpoint.parent_path() / name);
}

}  // namespace

Path prepare_destination(const Path& path) {
  if (path.empty()) reject("the path to save to is empty");
  if (path.extension() == ".json") {
    fail_file(path, "a name that ends in .json would be read as an index; use .safetensors");
  }
  std::error_code error;
  Path file =
      !path.has_filename() || fs::is_directory(path, error) ? path / default_file_name : path;
  if (file.has_parent_path() && !fs::create_directories(file.parent_path(), error) && error) {
    fail_file(file, "cannot make its folder: {}", error.message());
  }
  const fs::file_type type = fs::status(file, error).type();
  if (type == fs::file_type::none) fail_file(file, "cannot write it: {}", error.message());
  if (type != fs::file_type::not_found && type != fs::file_type::regular) {
    fail_file(file, "it exists, and is not a regular file");
  }
  return file;
}

StagedCheckpoint::StagedCheckpoint(const Snapshot& snapshot, Path destination, SaveOptions options)
    : snapshot_(snapshot),
      options_(std::move(options)),
      path_(std::move(destination)),
      arrays_(snapshot.list()),
      parts_(split(arrays_, options_.shard_bytes)),
      replaces_(is_listed(path_) || is_listed(index_of(path_))) {
  remove_abandoned_files(path_);
  for (const ArrayInfo& array : arrays_) total_bytes_ += array.bytes;
  if (parts_.size() == 1) {
    write_file(path_, arrays_);
    return;
  }
  name_shards();
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    write_file(path_.parent_path() / shard_names_[i], parts_[i]);
  }
}

void StagedCheckpoint::name_shards() {
  std::vector<std::string> names;
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    names.push_back(free_shard_name(path_, i + 1, parts_.size()));
  }
  if (names == shard_names_) return;
  shard_names_ = std::move(names);

  ShardIndex index;
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    for (const ArrayInfo& array : parts_[i]) index.file_of[array.name] = shard_names_[i];
  }
  const Path index_path = index_of(path_);
  const std::string text = write_index(index, total_bytes_, index_path);
  StagedFile& file = index_.emplace(index_path, replaces_);
  file.write(std::as_bytes(std::span(text)));
  file.finish();
}

void StagedCheckpoint::write_file(const Path& path, std::span<const ArrayInfo> arrays) {
  // Widest elements first, so that each array is aligned in the file.
  std::vector<ArrayInfo> ordered(arrays.begin(), arrays.end());
  std::stable_sort(ordered.begin(), ordered.end(), [](const ArrayInfo& a, const ArrayInfo& b) {
    return bits(a.dtype) > bits(b.dtype);
  });
  const std::string header = write_header(ordered, snapshot_.metadata(), path);
  StagedFile& file = files_.emplace_back(path, replaces_);
  file.write(std::as_bytes(std::span(header)));

  const auto write = [&](ConstBytes bytes) {
    for (std::size_t at = 0; at < bytes.size(); at += 16 * mib) {
      const ConstBytes part = bytes.subspan(at, std::min(16 * mib, bytes.size() - at));
      file.write(part);
      written_bytes_ += part.size();
      if (options_.progress) options_.progress(written_bytes_, total_bytes_);
    }
  };
  const LocalState& local = *Access::replicator(snapshot_)->local;
  for (const ArrayInfo& array : ordered) {
    const Revision& revision = Access::version(snapshot_)->at(array.name);
    if (is_sharded(revision)) {
      const Portions parts = portions_of(*Access::replicator(snapshot_), revision, nullptr);
      const Array whole = read_portions(local, parts, array.dtype, array.shape, {}, nullptr);
      write({bytes_of(whole), whole.bytes()});
      continue;
    }
    const Pack& pack = *revision.pack;
    const std::size_t replica = pack.filled_replica(pack.host_replica()).value();
    const Device device = pack.device_of(replica);
    const ConstBytes bytes = pack.bytes_in(replica, revision);
    wait(pack.replicas[replica].ready);
    device.is_host() ? write(bytes) : download(*local.pools, bytes, device, write);
  }
  file.finish();
}

void StagedCheckpoint::publish(FunctionRef<void()> waiting) {
  const Group& group = *Access::replicator(snapshot_)->group;
  SaveLock lock(path_, group.timeout(), waiting);
  // Asked with the lock held, so that the job cannot go on and save there in between.
  if (group.is_outsider() || is_listed(path_) || is_listed(index_of(path_)))
    group.require_member(true, "save over " + quote(path_.native()));
  // Whatever a killed save left would otherwise keep its names from the new shards.
  remove_unindexed(path_, lock.noted_shards());
  if (index_) name_shards();

  const Path index_path = index_of(path_);
  const std::set<std::string> old_shards = files_named_by(index_path);
  std::vector<Path> old_files{path_, index_path};
  for (const std::string& name : old_shards) old_files.push_back(path_.parent_path() / name);
  if (const std::optional<Permissions> permissions = Permissions::common_to(old_files)) {
    for (const StagedFile& file : files_) file.restrict_to(*permissions);
    if (index_) index_->restrict_to(*permissions);
  }

  const std::set<std::string> new_shards(shard_names_.begin(), shard_names_.end());
  lock.note_shards(old_shards);
  lock.note_shards(new_shards);
  try {
    take_names();
  } catch (const Error&) {
    remove_unindexed(path_, new_shards);
    throw;
  }
  // A reader prefers a whole file to an index of the same name, and finds shards by their index.
  if (index_ || !old_shards.empty()) {
    remove_old_file(index_ ? path_ : index_path);
    sync_folder_of(path_);
  }
  remove_unindexed(path_, old_shards);
}

void StagedCheckpoint::take_names() {
  if (index_) {
    for (std::size_t i = 0; i < files_.size(); ++i) {
      files_[i].publish(path_.parent_path() / shard_names_[i]);
    }
    sync_folder_of(path_);
    index_->publish(index_of(path_));
  } else {
    files_[0].publish(path_);
  }
  sync_folder_of(path_);
}

}  // namespace repliq::detail
