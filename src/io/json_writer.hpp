#pragma once

#include <string>
#include <string_view>

#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include "core/text.hpp"
#include "io/file.hpp"
#include "io/json_allocator.hpp"

namespace repliq::detail {

using JsonBuffer = rapidjson::GenericStringBuffer<rapidjson::UTF8<>, JsonAllocator>;

/// Writes the JSON of a checkpoint's file, refusing text that no reader would accept.
class JsonWriter
    : public rapidjson::Writer<JsonBuffer, rapidjson::UTF8<>, rapidjson::UTF8<>, JsonAllocator> {
 public:
  JsonWriter(JsonBuffer& buffer, const Path& path) : Writer(buffer), path_(path) {}

  /// A key or a value.
  void text(std::string_view value) {
    if (!is_utf8(value)) fail_file(path_, "cannot save {}: it is not UTF-8", quote(value));
    String(value.data(), static_cast<rapidjson::SizeType>(value.size()));
  }

 private:
  const Path& path_;
};

}  // namespace repliq::detail
