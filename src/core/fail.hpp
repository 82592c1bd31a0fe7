#pragma once

#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include <repliq/error.hpp>

namespace repliq::detail {

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorCode::invalid_argument, format, std::forward<Args>(args)...);
}

/// A user's text for a message: quoted, escaped, and cut short if it is very long.
std::string quote(std::string_view text);

/// What errno means right now.
std::string system_error_text();

}  // namespace repliq::detail
