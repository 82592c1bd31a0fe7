#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include <rapidjson/prettywriter.h>
#include <rapidjson/stringbuffer.h>

namespace repliq::cli {

/// Users' text, quoted and escaped if a terminal would otherwise act on it.
std::string printable(std::string_view text);

/// Such as "1 rank" or "4 ranks".
std::string count_of(std::size_t count, std::string_view noun);

/// One JSON object for stdout.
class JsonOutput : private rapidjson::StringBuffer,
                   public rapidjson::PrettyWriter<rapidjson::StringBuffer> {
 public:
  JsonOutput();
  /// A key or a value.
  JsonOutput& text(std::string_view value);
  void print();
};

}  // namespace repliq::cli
