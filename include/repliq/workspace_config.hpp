#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

#include <repliq/allocator.hpp>

namespace repliq {

/// How a workspace sizes and reuses its buffer. A cycle lasts from an open to its close.
struct WorkspaceConfig {
  enum class Allocation : std::uint8_t {
    strict,
    overallocate,  ///< Adds `overallocation` times the size.
  };
  /// When a workspace that has no buffer gets one, for its largest cycle so far.
  enum class Learning : std::uint8_t {
    none,
    first_loop,  ///< After the first cycle that allocates.
    over_time,   ///< After `learning_cycles`, or only by Workspace::resize if that is 0.
  };
  /// What becomes of a request that does not fit in the buffer.
  enum class Spill : std::uint8_t {
    external,    ///< It gets a block of its own.
    reallocate,  ///< The same, and the buffer grows after the cycle.
    fail,        ///< It throws OutOfMemory.
  };
  /// How long an allocation lives.
  enum class Reset : std::uint8_t {
    on_close,
    /// There are `cycles_alive` buffers, used in turn. What cycle n allocates lives until cycle
    /// n + cycles_alive opens.
    circular,
  };
  /// What a GPU's workspace holds. A host's has host memory alone.
  enum class Mirroring : std::uint8_t {
    full,       ///< A buffer on the GPU, and a pinned one once host memory is asked for.
    host_only,  ///< Pinned memory, for every request.
  };

  /// Sizes are for one cycle.
  std::size_t initial_bytes = 0;
  /// For a size that is learned.
  std::size_t min_bytes = 0;
  std::size_t max_bytes = unlimited;
  Allocation allocation = Allocation::overallocate;
  double overallocation = 0.3;
  Learning learning = Learning::first_loop;
  std::uint64_t learning_cycles = 0;
  Spill spill = Spill::external;
  Reset reset = Reset::on_close;
  std::size_t cycles_alive = 2;
  Mirroring mirroring = Mirroring::full;
  /// A power of two from 8 to 256.
  std::size_t alignment = 256;
  /// If set, the workspace lies in this file, or in a nameless one if it is a folder; a GPU's must
  /// be host_only. Its size is fixed: `initial_bytes`, or the file's if that is 0. A file keeps its
  /// contents.
  std::filesystem::path file{};

  friend bool operator==(const WorkspaceConfig&, const WorkspaceConfig&) = default;
};

}  // namespace repliq
