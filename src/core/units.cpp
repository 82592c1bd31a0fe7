#include "core/units.hpp"

#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <span>
#include <string>

#include <strings.h>

#include <repliq/options.hpp>

#include "core/fail.hpp"

namespace repliq {
namespace {

struct Unit {
  const char* suffix;
  double factor;
};

constexpr auto size_units = std::to_array<Unit>({
    {"", 1},
    {"B", 1},
    {"K", 0x1p10},
    {"KiB", 0x1p10},
    {"kB", 1e3},
    {"M", 0x1p20},
    {"MiB", 0x1p20},
    {"MB", 1e6},
    {"G", 0x1p30},
    {"GiB", 0x1p30},
    {"GB", 1e9},
    {"T", 0x1p40},
    {"TiB", 0x1p40},
    {"TB", 1e12},
});

constexpr auto time_units = std::to_array<Unit>(
    {{"", 1e3}, {"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"min", 60e3}, {"h", 3600e3}});

std::optional<std::int64_t> parse_quantity(std::string_view text, std::span<const Unit> units) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{}) return std::nullopt;
  std::string suffix(rest, text.end());
  suffix.erase(0, suffix.find_first_not_of(' '));
  for (const Unit& unit : units) {
    const double value = number * unit.factor;
    if (strcasecmp(suffix.c_str(), unit.suffix) == 0 && value >= 0 && value < 0x1p62) {
      return std::llround(value);
    }
  }
  return std::nullopt;
}

}  // namespace

std::size_t parse_size(std::string_view text) {
  const auto bytes = parse_quantity(text, size_units);
  if (!bytes) detail::reject("{} is not a size such as 4096, 512MiB or 2GB", detail::quote(text));
  return static_cast<std::size_t>(*bytes);
}

std::string format_size(std::size_t bytes) {
  if (bytes < detail::kib) return fmt::format("{} B", bytes);
  constexpr std::array names{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, names[unit]);
}

std::chrono::milliseconds detail::parse_duration(std::string_view text) {
  const auto milliseconds = parse_quantity(text, time_units);
  if (!milliseconds) reject("{} is not a duration such as 500ms, 30s or 10min", quote(text));
  return std::chrono::milliseconds(*milliseconds);
}

}  // namespace repliq
