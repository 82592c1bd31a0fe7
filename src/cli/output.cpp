#include "cli/output.hpp"

#include <fmt/core.h>

#include "core/text.hpp"

namespace repliq::cli {

std::string printable(std::string_view text) {
  std::string escaped = detail::escape(text);
  return !text.empty() && escaped.size() == text.size() + 2 ? std::string(text) : escaped;
}

std::string count_of(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

JsonOutput::JsonOutput() : PrettyWriter(static_cast<rapidjson::StringBuffer&>(*this)) {
  SetIndent(' ', 2);
  SetFormatOptions(rapidjson::kFormatSingleLineArray);
  StartObject();
}

JsonOutput& JsonOutput::text(std::string_view value) {
  const std::string valid = detail::as_utf8(value);
  String(valid.data(), static_cast<rapidjson::SizeType>(valid.size()));
  return *this;
}

void JsonOutput::print() {
  EndObject();
  fmt::print("{}\n", std::string_view(GetString(), GetSize()));
}

}  // namespace repliq::cli
