#include "io/checkpoint_writer.hpp"

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

#include "io/checkpoint_reader.hpp"
#include "io/shard_index.hpp"
#include "memory/staging.hpp"
#include "store/access.hpp"
#include "store/runtime.hpp"
#include "store/version.hpp"

namespace repliq::detail {
namespace {

namespace fs = std::filesystem;

Path file_for(const Path& path) {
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
  return file;
}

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

/// The files of the index that lies beside `path`, if there is one and it can be read.
std::set<std::string> shards_beside(const Path& path) {
  try {
    return read_index(Path(path) += index_suffix).files();
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

StagedCheckpoint::StagedCheckpoint(const Snapshot& snapshot, const Path& path, SaveOptions options)
    : snapshot_(snapshot), options_(std::move(options)), path_(file_for(path)) {
  const std::vector<ArrayInfo> arrays = snapshot.list();
  for (const ArrayInfo& array : arrays) total_bytes_ += array.bytes;
  const auto shards = split(arrays, options_.shard_bytes);
  const Path index_path = Path(path_) += index_suffix;
  const std::set<std::string> old_shards = shards_beside(path_);

  // A reader prefers a whole file to an index of the same name, and finds shards by their index.
  if (shards.size() == 1) {
    write_file(path_, arrays);
    if (!old_shards.empty()) outdated_.push_back(index_path);
  } else {
    write_shards(shards, old_shards, index_path);
    outdated_.push_back(path_);
  }
  // An index may name any file, but only shards that bear this checkpoint's name are its own.
  for (const std::string& shard : old_shards) {
    if (shard.starts_with(path_.stem().native() + "-"))
      outdated_.push_back(path_.parent_path() / shard);
  }
}

void StagedCheckpoint::write_shards(std::span<const std::span<const ArrayInfo>> shards,
                                    const std::set<std::string>& old_shards,
                                    const Path& index_path) {
  ShardIndex index;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    std::string stem =
        fmt::format("{}-{:05}-of-{:05}", path_.stem().native(), i + 1, shards.size());
    while (old_shards.contains(stem + ".safetensors")) stem += "b";
    const std::string name = stem + ".safetensors";
    write_file(path_.parent_path() / name, shards[i]);
    for (const ArrayInfo& array : shards[i]) index.file_of[array.name] = name;
  }
  const std::string text = write_index(index, total_bytes_, index_path);
  StagedFile& file = files_.emplace_back(index_path);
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
  StagedFile& file = files_.emplace_back(path);
  file.write(std::as_bytes(std::span(header)));

  const auto write = [&](ConstBytes bytes) {
    for (std::size_t at = 0; at < bytes.size(); at += 16 * mib) {
      const ConstBytes part = bytes.subspan(at, std::min(16 * mib, bytes.size() - at));
      file.write(part);
      written_bytes_ += part.size();
      if (options_.progress) options_.progress(written_bytes_, total_bytes_);
    }
  };
  Runtime& runtime = Access::runtime(snapshot_);
  const Device device = runtime.current_device();
  for (const ArrayInfo& array : ordered) {
    const Revision& revision = Access::version(snapshot_)->at(array.name);
    const Pack::Replica& replica = revision.pack->replicas[device.is_host() ? 0 : device.index()];
    const ConstBytes bytes(replica.data() + revision.offset, revision.bytes);
    wait(replica.ready);
    device.is_host() ? write(bytes) : download(*runtime.pools, bytes, device, write);
  }
  file.finish();
}

void StagedCheckpoint::publish() {
  for (StagedFile& file : files_) {
    if (&file == &files_.back() && files_.size() > 1) sync_folder_of(path_);
    file.publish();
  }
  sync_folder_of(path_);
  for (const Path& file : outdated_) {
    std::error_code error;
    fs::remove(file, error);
    if (error)
      fail_file(file, "cannot remove this part of the old checkpoint: {}", error.message());
  }
  if (!outdated_.empty()) sync_folder_of(path_);
}

}  // namespace repliq::detail
