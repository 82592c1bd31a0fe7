#include "core/cgroups.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>

#include "core/units.hpp"

namespace repliq::detail {
namespace {

namespace fs = std::filesystem;

/// What each version calls its files and counters.
struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* swap_limit;
  const char* swap_usage;
  /// Whether those two count memory as well.
  bool swap_includes_memory;
  std::array<std::string_view, 2> page_cache;
};

constexpr std::array<MemoryFiles, 2> memory_files{{{"memory.max",
                                                    "memory.current",
                                                    "memory.swap.max",
                                                    "memory.swap.current",
                                                    false,
                                                    {"active_file", "inactive_file"}},
                                                   {"memory.limit_in_bytes",
                                                    "memory.usage_in_bytes",
                                                    "memory.memsw.limit_in_bytes",
                                                    "memory.memsw.usage_in_bytes",
                                                    true,
                                                    {"total_active_file", "total_inactive_file"}}}};

/// No limit is "max" in v2, and a number near 2^63 in v1.
constexpr std::int64_t no_limit = std::int64_t{1} << 60;

/// Nothing if there is no such file.
std::optional<std::int64_t> number_in(const fs::path& path) {
  std::ifstream file(path);
  if (!file) return std::nullopt;
  std::int64_t number = 0;
  return file >> number ? std::min(number, no_limit) : no_limit;
}

std::int64_t page_cache_in(const fs::path& folder, const MemoryFiles& files) {
  std::ifstream counters(folder / "memory.stat");
  std::int64_t total = 0;
  std::int64_t bytes = 0;
  for (std::string name; counters >> name >> bytes;) {
    if (std::ranges::count(files.page_cache, name) > 0) total += bytes;
  }
  return total;
}

std::int64_t room_in(const fs::path& folder, const MemoryFiles& files, std::int64_t free_swap) {
  const std::int64_t limit = number_in(folder / files.limit).value_or(no_limit);
  if (limit == no_limit) return no_limit;
  const std::int64_t room = limit - number_in(folder / files.usage).value_or(0);
  std::int64_t swap = 0;
  if (const auto swap_limit = number_in(folder / files.swap_limit)) {
    swap = *swap_limit - number_in(folder / files.swap_usage).value_or(0);
    if (files.swap_includes_memory) swap -= room;
  }
  // The last few pages are left for the stacks and the heap, whose growth nothing can refuse.
  const std::int64_t margin = std::min<std::int64_t>(limit / 64, 64 * mib);
  return room + page_cache_in(folder, files) + std::clamp<std::int64_t>(swap, 0, free_swap) -
         margin;
}

}  // namespace

Cgroups::Cgroups(const fs::path& membership, const fs::path& mounts) {
  const auto add = [&](fs::path folder, const fs::path& group) {
    // A container may see its own group mounted as the root, under which the path does not exist.
    std::error_code absent;
    const fs::path parts = group.relative_path();
    for (auto part = parts.begin(); fs::is_directory(folder, absent); folder /= *part++) {
      if (std::ranges::count(folders_, folder) == 0) folders_.push_back(folder);
      if (part == parts.end() || *part == "..") break;
    }
  };
  add(mounts, "");
  std::ifstream lines(membership);
  for (std::string id, controllers, group; std::getline(lines, id, ':') &&
                                           std::getline(lines, controllers, ':') &&
                                           std::getline(lines, group);) {
    if (controllers.empty()) add(mounts, group);
    std::istringstream names(controllers);
    for (std::string name; std::getline(names, name, ',');) {
      if (name == "memory" || name == "cpu") add(mounts / name, group);
    }
  }
}

const Cgroups& Cgroups::own() {
  // Not destroyed, as memory may be allocated after it.
  static const auto* const groups = new Cgroups("/proc/self/cgroup", "/sys/fs/cgroup");
  return *groups;
}

std::size_t Cgroups::available_bytes(std::size_t free_swap) const {
  std::int64_t least = no_limit;
  for (const fs::path& folder : folders_) {
    for (const MemoryFiles& files : memory_files)
      least = std::min(least, room_in(folder, files, static_cast<std::int64_t>(free_swap)));
  }
  return static_cast<std::size_t>(std::max<std::int64_t>(least, 0));
}

int Cgroups::cpu_quota() const {
  std::int64_t least = std::numeric_limits<int>::max();
  for (const fs::path& folder : folders_) {
    std::int64_t quota = number_in(folder / "cpu.cfs_quota_us").value_or(0);
    std::int64_t period = number_in(folder / "cpu.cfs_period_us").value_or(0);
    std::ifstream(folder / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) least = std::min(least, (quota + period - 1) / period);
  }
  return static_cast<int>(least);
}

}  // namespace repliq::detail
