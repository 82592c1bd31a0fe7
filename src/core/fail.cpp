#include "core/fail.hpp"

#include <cerrno>
#include <system_error>

#include "core/text.hpp"

namespace repliq::detail {

std::string quote(std::string_view text) {
  constexpr std::size_t longest = 1024;
  return escape(text.substr(0, longest)) + (text.size() > longest ? "..." : "");
}

std::string system_error_text() { return std::generic_category().message(errno); }

}  // namespace repliq::detail
