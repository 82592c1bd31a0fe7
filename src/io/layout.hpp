#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "io/file.hpp"

// Which files make up a checkpoint. A checkpoint goes by the path of its whole file, such as
// model.safetensors, also when it is stored as an index and shards.
namespace repliq::detail {

inline constexpr std::string_view default_file_name = "model.safetensors";

/// The index that the checkpoint has, or would be given.
Path index_of(const Path& checkpoint);

/// The file at which a reader starts: the whole file if there is one, or else the index. `path`
/// may also be that file itself, or a folder with one checkpoint.
Path find_entry(const Path& path);

/// What the names of the checkpoint's new shards start with.
std::string shard_stem(const Path& checkpoint);

/// A name for shard `number`, from 1, that no file in the checkpoint's folder has.
std::string free_shard_name(const Path& checkpoint, std::size_t number, std::size_t count);

/// Whether `file`, as an index gives it, is named as a shard of this checkpoint. An index may name
/// any file, but a save removes no other.
bool is_shard_of(const Path& checkpoint, const std::string& file);

/// The files that an index names, or none if it cannot be read.
std::set<std::string> files_named_by(const Path& index);

/// For each index in `folder`, by name, the files that it names.
std::map<std::string, std::set<std::string>> indexes_in(const Path& folder);

}  // namespace repliq::detail
