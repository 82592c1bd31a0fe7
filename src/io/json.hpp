#pragma once

#include <string>
#include <string_view>

#include <rapidjson/document.h>
#include <rapidjson/error/en.h>

#include "io/file.hpp"
#include "io/json_allocator.hpp"

// RapidJSON, because it keeps duplicate keys, which we must detect, and parses in linear time.
namespace repliq::detail {

using JsonDocument =
    rapidjson::GenericDocument<rapidjson::UTF8<>, rapidjson::MemoryPoolAllocator<JsonAllocator>,
                               JsonAllocator>;
using JsonValue = JsonDocument::ValueType;

inline std::string_view text_of(const JsonValue& value) {
  return {value.GetString(), value.GetStringLength()};
}

/// Null if `object` is no object, or has no such member.
inline const JsonValue* member(const JsonValue& object, const char* name) {
  if (!object.IsObject()) return nullptr;
  const auto found = object.FindMember(name);
  return found == object.MemberEnd() ? nullptr : &found->value;
}

/// `what` names the text in errors, such as "its header".
inline JsonDocument parse_json_object(std::string_view text, const Path& path,
                                      std::string_view what) {
  // RapidJSON would take a NUL for the end of the text.
  if (const std::size_t nul = text.find('\0'); nul != std::string_view::npos) {
    fail_file(path, "{} is not JSON in UTF-8: byte {} is NUL", what, nul);
  }
  // Python writes NaN into the metadata of an index.
  JsonDocument document;
  document.Parse<rapidjson::kParseIterativeFlag | rapidjson::kParseValidateEncodingFlag |
                 rapidjson::kParseNanAndInfFlag>(text.data(), text.size());
  if (document.HasParseError()) {
    fail_file(path, "{} is not valid JSON at byte {}: {}", what, document.GetErrorOffset(),
              rapidjson::GetParseError_En(document.GetParseError()));
  }
  if (!document.IsObject()) fail_file(path, "{} is not a JSON object", what);
  return document;
}

}  // namespace repliq::detail
