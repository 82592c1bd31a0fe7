#pragma once

#include <cstddef>
#include <filesystem>
#include <vector>

namespace repliq::detail {

/// The limits that a container or a scheduler sets on a process through cgroups, v1 or v2. Those of
/// every ancestor hold too. They are read at each call, as they can change.
class Cgroups {
 public:
  /// `membership` is a file such as /proc/self/cgroup, and `mounts` a folder such as
  /// /sys/fs/cgroup.
  Cgroups(const std::filesystem::path& membership, const std::filesystem::path& mounts);
  static const Cgroups& own();

  /// How much more the process can take before the kernel kills it, where the machine has
  /// `free_swap`. Page cache that can be dropped counts as free.
  std::size_t available_bytes(std::size_t free_swap) const;
  /// How many cores its share of time amounts to, rounded up.
  int cpu_quota() const;

 private:
  /// Each group that it is in, or that is above one.
  std::vector<std::filesystem::path> folders_;
};

}  // namespace repliq::detail
