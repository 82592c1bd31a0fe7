#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

#include <strings.h>

#include "core/fail.hpp"
#include "core/units.hpp"

namespace repliq::detail {

// Reading a setting from its option or its environment variable.

inline std::optional<int> to_int(std::string_view text) {
  int value = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || rest != text.end()) return std::nullopt;
  return value;
}

inline int parse_count(std::string_view text) {
  const auto value = to_int(text);
  if (value.value_or(-1) < 0) reject("{} is not a whole number", quote(text));
  return *value;
}

inline bool parse_switch(const char* text) {
  const auto is = [&](const char* word) { return strcasecmp(text, word) == 0; };
  if (is("1") || is("on") || is("true") || is("yes")) return true;
  if (is("0") || is("off") || is("false") || is("no")) return false;
  reject("{} is neither on nor off", quote(text));
}

inline std::string as_text(const char* text) { return text; }

inline std::chrono::milliseconds checked_timeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) reject("the timeout must be positive");
  return std::min(timeout, longest_duration);
}

inline std::string option_for(std::string_view variable) {
  constexpr std::string_view prefix = "REPLIQ_";
  std::string name(variable.substr(variable.starts_with(prefix) ? prefix.size() : 0));
  std::ranges::transform(name, name.begin(), tolower);
  return "option " + name;
}

/// Sets `setting` from the option if that is set, or else from the variable if that is.
template <class Setting, class Value, class Parse, class Check = std::identity>
void choose(Setting& setting, const std::optional<Value>& option, const char* variable,
            const Parse& parse, Check check = {}) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): we never set any.
  if (!option && (text == nullptr || *text == '\0')) return;
  try {
    setting = option ? check(*option) : check(parse(text));
  } catch (const Error& error) {
    reject("{}: {}", option ? option_for(variable) : variable, error.what());
  }
}

}  // namespace repliq::detail
