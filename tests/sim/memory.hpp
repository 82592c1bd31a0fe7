#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "sim/scheduler.hpp"

namespace sim {

inline constexpr std::size_t usual_gpu_bytes = std::size_t{12} << 30;
inline constexpr std::size_t mapping_granularity = std::size_t{2} << 20;

enum class Use { read, write };

/// One allocation, or one reserved range. A GPU's addresses are inaccessible to the host; the bytes
/// lie in a shadow that only simulated operations reach.
struct Region {
  enum class Kind { device, reserved, pinned, registered };

  struct Mapping {
    std::size_t bytes;
    int gpu;
    /// The GPUs that may address a mapping of a reserved range.
    std::set<int> granted{};
    /// In a reserved range: the allocation, and whether it is another process's.
    std::uint64_t handle = 0;
    bool is_imported = false;
  };
  struct Access {
    std::uint64_t operation;
    const std::byte* begin;
    const std::byte* end;
    Use use;
    const char* what;
  };

  Kind kind;
  std::size_t bytes;
  std::ptrdiff_t shadow_offset;
  std::map<const std::byte*, Mapping> mappings{};
  /// Those that the host does not know to be over.
  std::map<Stream*, std::deque<Access>> accesses{};

  bool is_on_host() const { return kind == Kind::pinned || kind == Kind::registered; }
};

/// Device and pinned memory. It checks each queued use against the others by their vector clocks,
/// so a missing wait is found whether or not the race goes wrong in this run.
class Memory {
 public:
  std::byte* add_region(Region::Kind kind, std::size_t bytes);
  void remove_region(const void* start, Region::Kind kind);
  /// Makes the caller's own pages a region.
  void register_pages(const void* start, std::size_t bytes);
  void unregister_pages(const void* start);
  /// Null for ordinary host memory.
  Region* find(const void* address);

  /// Backs part of a region with poison.
  /// In a reserved range, the bytes are those at `offset` of `file`.
  void map(const void* start, const Region::Mapping& mapping, int file = -1, off_t offset = 0);
  void unmap(const void* start, std::size_t bytes);
  Region::Mapping& mapping_at(const void* address);
  std::size_t bytes_in_use(int gpu) const;
  std::size_t free_bytes(int gpu) const {
    return gpu_bytes - std::min(gpu_bytes, bytes_in_use(gpu));
  }

  /// Checks and notes a use by the next operation on `stream`. Returns where the bytes really are.
  std::byte* claim(Stream& stream, const void* start, std::size_t bytes, Use use, const char* what);
  /// Refuses unless `gpu` can address all of the range.
  void require_reachable(int gpu, const void* start, std::size_t bytes, const char* what);

  /// Objects if the host has changed pinned bytes without having seen the end of a read of them.
  void check_watches();

  /// The size of each GPU, and the most that has been in use on any.
  std::size_t gpu_bytes = usual_gpu_bytes;
  std::size_t peak_bytes = 0;

 private:
  struct Watch {
    const Stream* stream;
    std::uint64_t operation;
    const std::byte* start;
    std::vector<std::byte> bytes;
  };

  void forget_watches(const std::byte* start, std::size_t bytes);

  std::deque<Watch> watches_;
  std::map<const std::byte*, Region> regions_;
  std::map<int, std::size_t> bytes_in_use_;
};

}  // namespace sim
