#include "core/units.hpp"
#include "core/wire.hpp"
#include "io/header.hpp"
#include "io/json_writer.hpp"

namespace repliq::detail {

std::string write_header(std::span<const ArrayInfo> arrays, const Metadata& metadata,
                         const Path& path) {
  JsonBuffer buffer;
  JsonWriter json(buffer, path);
  json.StartObject();
  if (!metadata.empty()) {
    json.text("__metadata__");
    json.StartObject();
    for (const auto& [key, value] : metadata) {
      json.text(key);
      json.text(value);
    }
    json.EndObject();
  }

  std::uint64_t offset = 0;
  for (const ArrayInfo& array : arrays) {
    if (array.name == "__metadata__") {
      fail_file(path, "cannot save an array named \"__metadata__\", which the format reserves");
    }
    json.text(array.name);
    json.StartObject();
    json.text("dtype");
    json.text(to_string(array.dtype));
    json.text("shape");
    json.StartArray();
    for (const std::int64_t extent : array.shape) json.Int64(extent);
    json.EndArray();
    json.text("data_offsets");
    json.StartArray();
    json.Uint64(offset);
    json.Uint64(offset += array.bytes);
    json.EndArray();
    json.EndObject();
  }
  json.EndObject();

  std::string header(buffer.GetString(), buffer.GetSize());
  header.resize(round_up(header.size(), 8), ' ');
  if (header.size() > largest_header_bytes) {
    fail_file(path, "its header of {} bytes would be past the format's limit of {}; save in shards",
              header.size(), largest_header_bytes);
  }
  return MessageWriter().put_text(header).take();
}

}  // namespace repliq::detail
