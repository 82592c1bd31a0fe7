#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <repliq/workspace.hpp>

#include "memory/pools.hpp"
#include "memory/workspace/backing_file.hpp"
#include "memory/workspace/cycle.hpp"

namespace repliq::detail {

/// What a workspace has of one kind of memory: its buffers, its spills, and the size it has
/// learned.
class Region {
 public:
  /// `pools` and `config` must outlive it.
  Region(Pools& pools, const WorkspaceConfig& config, std::shared_ptr<WorkspaceIdentity> workspace,
         MemoryKind kind);
  ~Region();

  MemoryKind kind() const noexcept { return kind_; }
  std::size_t capacity() const noexcept { return stats_.capacity_bytes; }
  Bump& bump() noexcept { return bump_; }

  /// Ends the lives of the allocations whose buffer cycle `number` will use.
  void turn_to(std::uint64_t number, Stream stream) noexcept;
  /// Joins that cycle: gets its buffer, and orders the stream, or the host, after its last users.
  void join(bool use_buffer);
  /// Null unless it has joined the open cycle.
  const std::shared_ptr<Cycle>& cycle() const noexcept { return joined_; }
  std::byte* allocate(std::size_t bytes);
  void set_enabled(bool enabled) noexcept;
  void leave() noexcept;

  /// Grows the capacity to the largest cycle, if the policies allow.
  void learn() noexcept;
  /// Gets a buffer of that capacity now, so that the next cycle need not.
  void provide(std::optional<Stream> stream);
  /// Gives the buffers back, and keeps the capacity. No cycle may be open.
  void release() noexcept;

  WorkspaceStats stats() const;

 private:
  struct Slot {
    Block buffer;
    std::size_t capacity = 0;
    std::vector<Block> spills;
    /// The cycle whose allocations lie here.
    std::shared_ptr<Cycle> cycle;
    /// What may still use the buffer after that cycle has expired.
    std::vector<Event> busy;
  };

  bool is_ring() const noexcept { return config_.reset == WorkspaceConfig::Reset::circular; }
  bool on_gpu() const noexcept { return allocator_.on_gpu(); }
  Queue queue() const noexcept { return {workspace_->device, stream_}; }
  std::size_t used_bytes() const noexcept { return static_cast<std::size_t>(bump_.next - start_); }
  void provide(Slot& slot, std::optional<Stream> stream);
  void expire(Slot& slot) const noexcept;
  static void drop_buffer(Slot& slot) noexcept;

  Pools& pools_;
  const WorkspaceConfig& config_;
  std::shared_ptr<WorkspaceIdentity> workspace_;
  MemoryKind kind_;
  CachingAllocator& allocator_;
  std::optional<BackingFile> file_;
  std::vector<Slot> slots_;
  WorkspaceStats stats_;

  // The cycle that it has turned to.
  std::uint64_t number_ = 0;
  Stream stream_;
  Slot* slot_;
  std::shared_ptr<Cycle> joined_;
  Bump bump_;
  std::byte* start_ = nullptr;
  std::byte* limit_ = nullptr;
  bool enabled_ = true;
  bool use_buffer_ = true;
};

}  // namespace repliq::detail
