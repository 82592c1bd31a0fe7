#pragma once

#include <string>
#include <string_view>

#include <fmt/core.h>
#include <rapidjson/encodings.h>
#include <rapidjson/memorystream.h>

// Inline, as the command uses these too.
namespace repliq::detail {

inline bool is_utf8(std::string_view text) {
  struct {
    void Put(char /*byte*/) {}  // NOLINT(readability-identifier-naming): RapidJSON calls it.
  } discard;
  for (rapidjson::MemoryStream input(text.data(), text.size()); input.Tell() < text.size();) {
    if (!rapidjson::UTF8<>::Validate(input, discard)) return false;
  }
  return true;
}

/// The text itself if it is UTF-8, or else with U+FFFD for each byte outside ASCII.
inline std::string as_utf8(std::string_view text) {
  if (is_utf8(text)) return std::string(text);
  std::string result;
  for (const char byte : text) {
    result += (byte & 0x80) == 0 ? std::string_view(&byte, 1) : "\xef\xbf\xbd";
  }
  return result;
}

/// In quotes, with control characters escaped. fmt 9 aborts on anything but UTF-8.
inline std::string escape(std::string_view text) { return fmt::format("{:?}", as_utf8(text)); }

}  // namespace repliq::detail
