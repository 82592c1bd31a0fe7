#include "io/shard_index.hpp"

#include <algorithm>

#include "io/json.hpp"
#include "io/json_writer.hpp"

namespace repliq::detail {

std::set<std::string> ShardIndex::files() const {
  std::set<std::string> names;
  for (const auto& entry : file_of) names.insert(entry.second);
  return names;
}

ShardIndex read_index(const InputFile& file) {
  constexpr std::uint64_t largest_index_bytes = 1'000'000'000;
  const Path& path = file.path();
  if (file.size() > largest_index_bytes) {
    fail_file(path, "an index of {} bytes is past the limit of {}", file.size(),
              largest_index_bytes);
  }
  const std::string text = file.read_text(0, file.size());
  reject_lfs_pointer(path, text);
  const JsonDocument json = parse_json_object(text, path, "the index");
  const JsonValue* map = member(json, "weight_map");
  if (map == nullptr || !map->IsObject()) {
    fail_file(path, "it is not the index of a sharded checkpoint: it has no \"weight_map\" object");
  }

  if (map->ObjectEmpty()) fail_file(path, "its \"weight_map\" names no shard");

  ShardIndex index;
  for (const auto& item : map->GetObject()) {
    const std::string_view name = text_of(item.name);
    if (!item.value.IsString()) fail_file(path, "the file of {} is not a string", quote(name));
    const Path shard = Path(text_of(item.value)).lexically_normal();
    if (shard.empty() || shard.is_absolute() || *shard.begin() == ".." ||
        shard.native().find('\0') != std::string::npos) {
      fail_file(path, "the file {} of {} is not inside the index's folder",
                quote(text_of(item.value)), quote(name));
    }
    if (!index.file_of.emplace(name, shard).second) {
      fail_file(path, "the name {} is a duplicate", quote(name));
    }
  }
  return index;
}

std::string write_index(const ShardIndex& index, std::uint64_t total_bytes, const Path& path) {
  JsonBuffer buffer;
  JsonWriter json(buffer, path);
  json.StartObject();
  json.text("metadata");
  json.StartObject();
  json.text("total_size");
  json.Uint64(total_bytes);
  json.EndObject();
  json.text("weight_map");
  json.StartObject();
  for (const auto& [name, file] : index.file_of) {
    json.text(name);
    json.text(file);
  }
  json.EndObject();
  json.EndObject();
  return std::string(buffer.GetString(), buffer.GetSize()) + "\n";
}

}  // namespace repliq::detail
