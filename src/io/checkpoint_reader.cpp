#include "io/checkpoint_reader.hpp"

#include <algorithm>
#include <system_error>
#include <unordered_map>

#include <repliq/checkpoint.hpp>

#include "io/shard_index.hpp"

namespace repliq::detail {
namespace {

namespace fs = std::filesystem;

/// True for a broken link too, so that opening it gives the error.
bool is_listed(const Path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// The file of that name, or else its index if it has been saved in shards.
Path whole_or_index(const Path& path) {
  const Path index = Path(path) += index_suffix;
  return !is_listed(path) && is_listed(index) ? index : path;
}

Path find_in_folder(const Path& folder) {
  if (Path usual = whole_or_index(folder / default_file_name); is_listed(usual)) return usual;

  std::vector<std::string> indexes;
  std::vector<std::string> files;
  std::string pickle;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.')) continue;  // Such as the "._" files that macOS leaves.
    if (name.ends_with(".safetensors.index.json")) indexes.push_back(name);
    if (name.ends_with(".safetensors")) files.push_back(name);
    if (name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".pth")) pickle = name;
  }
  if (error) fail_file(folder, "cannot list it: {}", error.message());

  std::vector<std::string>& found = indexes.empty() ? files : indexes;
  std::sort(found.begin(), found.end());
  if (found.empty() && !pickle.empty()) {
    fail_file(folder,
              "it has no safetensors file, only a pickle such as {}; convert that with "
              "safetensors.torch.save_file",
              quote(pickle));
  }
  if (found.empty()) fail_file(folder, "it has no safetensors file");
  // Without their index, there is no telling whether the shards are all there.
  if (indexes.empty() && found[0].find("-of-0") != std::string::npos) {
    fail_file(folder, "it has shards such as {}, but their index is missing", quote(found[0]));
  }
  if (found.size() > 1) {
    fail_file(folder, "it has several checkpoints, such as {} and {}; name one", quote(found[0]),
              quote(found[1]));
  }
  if (indexes.empty()) return folder / found[0];
  return whole_or_index((folder / found[0]).replace_extension().replace_extension());
}

void add_shard(OpenCheckpoint& checkpoint, const Path& path) {
  InputFile file(path);
  Header header = read_header(file);
  for (const auto& [key, value] : header.metadata) {
    if (checkpoint.metadata.emplace(key, value).first->second != value) {
      checkpoint.warnings.push_back(
          fmt::format("{}: its metadata {} differs from an earlier "
                      "shard's, which is kept",
                      quote(path.native()), quote(key)));
    }
  }
  constexpr std::size_t most_open_files = 128;
  if (checkpoint.shards.size() >= most_open_files) file.close_between_reads();
  checkpoint.shards.push_back({std::move(file), std::move(header.entries)});
}

/// The shards are the truth. Published indexes do name absent arrays, and leave out present ones.
void compare_with_index(OpenCheckpoint& checkpoint, const ShardIndex& index, const Path& path) {
  std::unordered_map<std::string_view, const InputFile*> holders;
  std::vector<std::string_view> unlisted;
  for (const OpenCheckpoint::Shard& shard : checkpoint.shards) {
    for (const Header::Entry& entry : shard.entries) {
      const auto [holder, is_new] = holders.emplace(entry.info.name, &shard.file);
      if (!is_new) {
        fail_file(shard.file.path(), "the name {} is a duplicate of one in {}",
                  quote(entry.info.name), quote(holder->second->path().native()));
      }
      if (!index.file_of.contains(entry.info.name)) unlisted.emplace_back(entry.info.name);
    }
  }
  std::vector<std::string_view> absent;
  for (const auto& entry : index.file_of) {
    if (!holders.contains(entry.first)) absent.emplace_back(entry.first);
  }

  const auto warn = [&](const std::vector<std::string_view>& names, std::string_view fault) {
    if (names.empty()) return;
    checkpoint.warnings.push_back(
        fmt::format("{}: {}: {}{}", quote(path.native()), fault, quote(names[0]),
                    names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : ""));
  };
  warn(absent, "it names arrays that no shard has");
  warn(unlisted, "it leaves out arrays that its shards have");
}

}  // namespace

OpenCheckpoint open_checkpoint(const Path& path) {
  std::error_code ignored;
  const Path entry = fs::is_directory(path, ignored) ? find_in_folder(path) : whole_or_index(path);
  OpenCheckpoint checkpoint;
  if (entry.extension() != ".json") {
    add_shard(checkpoint, entry);
    return checkpoint;
  }
  const ShardIndex index = read_index(entry);
  for (const std::string& file : index.files()) add_shard(checkpoint, entry.parent_path() / file);
  compare_with_index(checkpoint, index, entry);
  return checkpoint;
}

}  // namespace repliq::detail

repliq::CheckpointInfo repliq::inspect(const std::filesystem::path& checkpoint) {
  detail::OpenCheckpoint opened = detail::open_checkpoint(checkpoint);
  CheckpointInfo info{{}, {}, std::move(opened.metadata), std::move(opened.warnings)};
  for (auto& shard : opened.shards) {
    info.files.push_back(shard.file.path());
    for (auto& entry : shard.entries) info.arrays.push_back(std::move(entry.info));
  }
  std::sort(info.arrays.begin(), info.arrays.end(),
            [](const ArrayInfo& a, const ArrayInfo& b) { return a.name < b.name; });
  return info;
}
