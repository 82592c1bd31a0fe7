#include "io/layout.hpp"

#include <algorithm>
#include <optional>
#include <regex>
#include <system_error>
#include <vector>

#include <fmt/format.h>
#include <linux/limits.h>

#include "io/shard_index.hpp"

namespace repliq::detail {
namespace {

constexpr std::string_view extension = ".safetensors";

std::set<std::string> names_in(const Path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  if (error) fail_file(folder, "cannot list it: {}", error.message());
  return names;
}

/// What comes before the numbers, if `name` is a shard's such as model-00001-of-00002.safetensors.
std::optional<std::string> stem_of_shard(const std::string& name) {
  static const std::regex shard(R"(([^/]*)[-_.]\d+-of-\d+b*(\.\w+)?\.safetensors)");
  std::smatch match;
  if (name.size() > NAME_MAX || !std::regex_match(name, match, shard)) return std::nullopt;
  return match[1];
}

struct IndexName {
  std::string checkpoint;
  /// For a variant such as fp16, the checkpoint that it is a variant of.
  std::string plain;
};

/// Hugging Face calls the index of unet.fp16.safetensors unet.safetensors.index.fp16.json.
std::optional<IndexName> parse_index_name(const std::string& name) {
  if (name.ends_with(index_suffix)) {
    return IndexName{name.substr(0, name.size() - index_suffix.size()), ""};
  }
  static const std::regex variant(R"((.*)\.safetensors\.index\.([^.]+)\.json)");
  std::smatch match;
  if (!std::regex_match(name, match, variant)) return std::nullopt;
  return IndexName{match.format("$1.$2.safetensors"), match.format("$1.safetensors")};
}

Path whole_or_index(const Path& checkpoint) {
  Path index = index_of(checkpoint);
  if (!is_listed(index)) return checkpoint;
  // What looks like the whole file may be only one of the index's shards.
  const bool is_whole =
      is_listed(checkpoint) && !files_named_by(index).contains(checkpoint.filename());
  return is_whole ? checkpoint : index;
}

bool is_pickle(std::string_view name) {
  return name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".pth");
}

bool starts_as_safetensors(const Path& path) try {
  return InputFile(path).read_text(4, 5) == std::string_view("\0\0\0\0{", 5);
} catch (const Error&) {
  return false;
}

/// For each checkpoint in `folder`, the name of its whole file or else of its index.
std::map<std::string, std::string> checkpoints_in(const Path& folder) {
  std::map<std::string, std::string> found;
  std::set<std::string> indexed;
  // Hidden files, such as the "._" ones that macOS leaves, are no checkpoints.
  for (const auto& [index, files] : indexes_in(folder)) {
    const bool of_safetensors = index.find(extension) != std::string::npos ||
                                (!files.empty() && files.begin()->ends_with(extension));
    if (index.starts_with('.')) continue;
    indexed.insert(files.begin(), files.end());
    if (of_safetensors)
      found.emplace(parse_index_name(index).value_or(IndexName{}).checkpoint, index);
  }
  // Where one checkpoint goes without the extension, as ckpt.1000 does, others may too.
  const bool any_name =
      std::ranges::any_of(found, [](const auto& one) { return !one.first.ends_with(extension); });
  std::vector<std::string> stray_shards;
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with('.') || indexed.contains(name)) continue;
    if (!name.ends_with(extension) && !(any_name && starts_as_safetensors(folder / name))) continue;
    if (stem_of_shard(name)) {
      stray_shards.push_back(name);
    } else {
      found[name] = name;
    }
  }
  // Without their index, there is no telling whether shards are all there. Those named after a
  // checkpoint that is there belong to a save that is replacing it.
  for (const std::string& shard : stray_shards) {
    if (std::ranges::none_of(found, [&](auto& one) { return is_shard_of(one.first, shard); })) {
      fail_file(folder, "it has shards such as {}, but their index is missing", quote(shard));
    }
  }
  return found;
}

Path find_in_folder(const Path& folder) {
  if (Path usual = whole_or_index(folder / default_file_name); is_listed(usual)) return usual;

  const std::map<std::string, std::string> found = checkpoints_in(folder);
  std::vector<std::string> choices;
  for (const auto& [checkpoint, entry] : found) {
    const std::optional<IndexName> index = parse_index_name(entry);
    if (!index || !found.contains(index->plain)) choices.push_back(entry);
  }
  if (choices.size() == 1) return folder / choices[0];
  if (choices.size() > 1) {
    constexpr std::size_t most_shown = 20;
    choices.clear();
    for (const auto& [checkpoint, entry] : found) choices.push_back(quote(entry));
    if (choices.size() > most_shown) {
      choices.resize(most_shown);
      choices.push_back(fmt::format("and {} more", found.size() - most_shown));
    }
    fail_file(folder, "it has several checkpoints; name one of {}", fmt::join(choices, ", "));
  }
  const std::set<std::string> names = names_in(folder);
  if (const auto pickle = std::ranges::find_if(names, is_pickle); pickle != names.end()) {
    fail_file(folder,
              "it has no safetensors file, only a pickle such as {}; convert that with "
              "safetensors.torch.save_file",
              quote(*pickle));
  }
  fail_file(folder, "it has no safetensors file");
}

}  // namespace

Path index_of(const Path& checkpoint) {
  Path usual = Path(checkpoint) += index_suffix;
  const Path stem = checkpoint.stem();
  if (checkpoint.extension() != extension || !stem.has_extension() || is_listed(usual))
    return usual;
  Path variant = checkpoint.parent_path() / fmt::format("{}{}.index{}.json", stem.stem().native(),
                                                        extension, stem.extension().native());
  return is_listed(variant) ? variant : usual;
}

Path find_entry(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) ? find_in_folder(path) : whole_or_index(path);
}

std::string shard_stem(const Path& checkpoint) {
  return checkpoint.extension() == extension ? checkpoint.stem() : checkpoint.filename();
}

std::string free_shard_name(const Path& checkpoint, std::size_t number, std::size_t count) {
  std::string name = fmt::format("{}-{:05}-of-{:05}", shard_stem(checkpoint), number, count);
  while (is_listed((checkpoint.parent_path() / name) += extension)) name += 'b';
  return name += extension;
}

bool is_shard_of(const Path& checkpoint, const std::string& file) {
  // Shards in use bear the checkpoint's name with its extension or without, whatever that is.
  const std::optional<std::string> stem = stem_of_shard(file);
  return stem && (*stem == checkpoint.filename() || *stem == checkpoint.stem() ||
                  (*stem == checkpoint.stem().stem() &&
                   file.ends_with(checkpoint.stem().extension().native() + ".safetensors")));
}

std::set<std::string> files_named_by(const Path& index) {
  try {
    return read_index(InputFile(index)).files();
  } catch (const Error&) {
    return {};
  }
}

std::map<std::string, std::set<std::string>> indexes_in(const Path& folder) {
  std::map<std::string, std::set<std::string>> indexes;
  for (const std::string& name : names_in(folder)) {
    if (parse_index_name(name)) indexes[name] = files_named_by(folder / name);
  }
  return indexes;
}

}  // namespace repliq::detail
