#include "io/checkpoint_reader.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include <repliq/checkpoint.hpp>

#include "io/layout.hpp"
#include "io/shard_index.hpp"

namespace repliq::detail {
namespace {

InputFile open_entry(const Path& path) {
  // A save that swaps a whole file for shards, or back, can fall between two looks at the folder.
  // It would take a new one to spoil each further attempt.
  for (int attempts_left = 8;; --attempts_left) {
    try {
      return InputFile(find_entry(path));
    } catch (const Error&) {
      if (attempts_left == 1) throw;
    }
  }
}

void read_headers(OpenCheckpoint& checkpoint) {
  for (auto& [file, entries] : checkpoint.shards) {
    Header header = read_header(file);
    for (const auto& [key, value] : header.metadata) {
      if (checkpoint.metadata.emplace(key, value).first->second == value) continue;
      checkpoint.warnings.push_back(
          fmt::format("{}: its metadata {} differs from an earlier shard's, which is kept",
                      quote(file.path().native()), quote(key)));
    }
    entries = std::move(header.entries);
  }
}

/// Where the shard that the index names for an array has it, drops other shards' copies.
void drop_stale_copies(OpenCheckpoint& checkpoint, const ShardIndex& index, const Path& folder) {
  const auto is_named_for = [&](const InputFile& file, const Header::Entry& entry) {
    const auto named = index.file_of.find(entry.info.name);
    return named != index.file_of.end() && folder / named->second == file.path();
  };
  std::unordered_set<std::string> settled;
  for (const auto& [file, entries] : checkpoint.shards) {
    for (const Header::Entry& entry : entries) {
      if (is_named_for(file, entry)) settled.insert(entry.info.name);
    }
  }
  for (OpenCheckpoint::Shard& shard : checkpoint.shards) {
    std::erase_if(shard.entries, [&](const Header::Entry& entry) {
      return settled.contains(entry.info.name) && !is_named_for(shard.file, entry);
    });
  }
}

/// Published indexes do name absent arrays, and leave out present ones.
void compare_with_index(OpenCheckpoint& checkpoint, const ShardIndex& index, const Path& path) {
  std::unordered_map<std::string_view, const InputFile*> holders;
  std::vector<std::string> unlisted;
  for (const OpenCheckpoint::Shard& shard : checkpoint.shards) {
    for (const Header::Entry& entry : shard.entries) {
      const auto [holder, is_new] = holders.emplace(entry.info.name, &shard.file);
      if (!is_new) {
        fail_file(shard.file.path(),
                  "the name {} is a duplicate of one in {}, and the index names neither for it",
                  quote(entry.info.name), quote(holder->second->path().native()));
      }
      if (!index.file_of.contains(entry.info.name)) unlisted.push_back(entry.info.name);
    }
  }
  for (const auto& entry : index.file_of) {
    if (!holders.contains(entry.first)) checkpoint.absent.push_back(entry.first);
  }

  const auto warn = [&](const std::vector<std::string>& names, std::string_view fault) {
    if (names.empty()) return;
    checkpoint.warnings.push_back(
        fmt::format("{}: {}: {}{}", quote(path.native()), fault, quote(names[0]),
                    names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : ""));
  };
  warn(checkpoint.absent, "it names arrays that no shard has");
  warn(unlisted, "it leaves out arrays that its shards have");
}

/// Nothing if a save got in the way. A save never touches the shards of the index that is in place,
/// so those that were opened before the index was replaced are all of its version.
std::optional<OpenCheckpoint> try_to_open(const Path& path) {
  OpenCheckpoint checkpoint;
  InputFile entry = open_entry(path);
  const Path entry_path = entry.path();
  const bool is_index = entry_path.extension() == ".json";
  try {
    if (!is_index) {
      checkpoint.shards.push_back({std::move(entry), {}});
      read_headers(checkpoint);
      return checkpoint;
    }
    const ShardIndex index = read_index(checkpoint.index.emplace(std::move(entry)));
    for (const std::string& file : index.files()) {
      checkpoint.shards.push_back({InputFile(entry_path.parent_path() / file), {}});
      checkpoint.shards.back().file.spare_descriptor();
    }
    if (checkpoint.was_replaced()) return std::nullopt;
    read_headers(checkpoint);
    drop_stale_copies(checkpoint, index, entry_path.parent_path());
    compare_with_index(checkpoint, index, entry_path);
    return checkpoint;
  } catch (const Error&) {
    if (checkpoint.was_replaced()) return std::nullopt;
    throw;
  }
}

}  // namespace

bool OpenCheckpoint::was_replaced() const {
  return index ? index->was_replaced() : !shards.empty() && shards[0].file.was_replaced();
}

OpenCheckpoint open_checkpoint(const Path& path) try {
  // A file that some program writes in place without end must not hold a load for ever.
  constexpr int most_attempts = 1000;
  for (int attempt = 0; attempt < most_attempts; ++attempt) {
    if (std::optional<OpenCheckpoint> checkpoint = try_to_open(path)) return std::move(*checkpoint);
  }
  fail_file(path, "it changed during each of {} attempts to open it", most_attempts);
} catch (const std::bad_alloc&) {
  throw OutOfMemory(
      fmt::format("{}: out of memory while reading its headers", quote(path.native())));
}

}  // namespace repliq::detail

repliq::CheckpointInfo repliq::inspect(const std::filesystem::path& checkpoint) {
  detail::OpenCheckpoint opened = detail::open_checkpoint(checkpoint);
  CheckpointInfo info{{}, {}, std::move(opened.metadata), std::move(opened.warnings)};
  if (opened.index) info.index = opened.index->path();
  for (auto& shard : opened.shards) {
    info.files.push_back(shard.file.path());
    for (auto& entry : shard.entries) info.arrays.push_back(std::move(entry.info));
  }
  std::sort(info.arrays.begin(), info.arrays.end(),
            [](const ArrayInfo& a, const ArrayInfo& b) { return a.name < b.name; });
  return info;
}
