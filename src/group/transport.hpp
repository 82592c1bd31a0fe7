#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <repliq/array.hpp>

#include "codec/chunk.hpp"
#include "device/queue.hpp"
#include "group/call.hpp"
#include "telemetry/traffic.hpp"

namespace repliq::detail {

/// An array on a rank's first GPU whose values belong at `offset` of an extent.
struct LentPart {
  Array array;
  std::size_t offset;
};

/// A stretch of payload that is contiguous on every device, or in every node's host memory.
struct Extent {
  std::size_t bytes = 0;
  /// The rank that sends it, and the device of that rank's that has it.
  int root = 0;
  int origin = 0;
  /// On the root, where it lies.
  std::byte* source = nullptr;
  /// For each of this rank's devices, or for its host memory, where it should go, or null.
  std::vector<std::byte*> targets{};
  /// The name of its first array, if it has any.
  std::string_view array_name{};
  /// If there are any, the root sends these in place of its source, and the others get it in these
  /// as well as in their targets. Only for a transport that reaches_lent_arrays.
  std::vector<LentPart> lent{};
  /// For a transport that codes. The base is that of this rank's source, or of its target.
  ElementType type{};
  Base base{};
  /// Whether the root has a base. Every rank says the same, even one that lacks its own.
  bool has_base = false;
};

struct Slice {
  std::size_t extent;
  std::size_t offset;
  std::size_t bytes;
};

/// `largest_with_base` is for the extents that have one.
inline std::vector<Slice> cut_into_slices(const std::vector<Extent>& extents, std::size_t largest,
                                          std::optional<std::size_t> largest_with_base = {}) {
  std::vector<Slice> slices;
  for (std::size_t index = 0; index < extents.size(); ++index) {
    const Extent& extent = extents[index];
    const std::size_t step = extent.has_base ? largest_with_base.value_or(largest) : largest;
    for (std::size_t at = 0; at < extent.bytes; at += step)
      slices.push_back({index, at, std::min(step, extent.bytes - at)});
  }
  return slices;
}

/// What this rank sends, which may still be on its way from a file or from the caller's memory.
class Supply {
 public:
  virtual ~Supply() = default;
  /// Whether work that goes on `queue` from now on will find the slice in place. Does not block.
  virtual bool ready(const Slice& slice, Queue queue) = 0;
};

/// One broadcast, with all its memory in hand, so that nothing is left to fail on one rank alone.
class Transfer {
 public:
  virtual ~Transfer() = default;
  /// Returns when this rank's targets are filled and its source is no longer read.
  virtual void run(Call& call, Supply& supply) = 0;
  /// After that: unless every rank's is, some targets are wrong, and must be sent again uncoded.
  virtual bool is_sound() const { return true; }
};

/// Transfers between one GPU of this rank and one of another, on demand.
///
/// They have no place in the order of collectives, so a rank does one thing at a time: a transfer
/// needs the turn of both its ranks, and never waits for one. A collective waits for its rank's.
class GpuLinks {
 public:
  /// Held until this rank's part is over.
  using Turn = std::shared_ptr<void>;
  struct Exchange {
    bool sends;
    Device device;
    int peer;
    int peer_device;
    std::vector<std::span<std::byte>> buffers;
  };

  virtual ~GpuLinks() = default;
  /// Null while the turn is taken.
  virtual Turn try_turn() = 0;
  /// Blocks until it is done, which needs the peer's matching call. After a failure the buffers may
  /// still be written, and the transport is of no more use.
  virtual void run(const Exchange& exchange, Clock::duration timeout) = 0;
  /// Makes run fail soon. Any thread may call it.
  virtual void cancel() noexcept = 0;
};

/// Collectives in place, over every GPU of the job. After any failure, the only thing left to do is
/// abort.
class GpuCollectives {
 public:
  virtual ~GpuCollectives() = default;
  /// For collectives, which must hold it from their first launch until they are done.
  virtual GpuLinks::Turn wait_for_turn(Call& call) = 0;
  /// Queues a sum on the collective lane of each GPU's first device. `buffers` has an entry for
  /// each device.
  virtual void all_reduce(Call& call, std::span<std::byte* const> buffers, std::size_t bytes,
                          DType dtype) = 0;
  /// Likewise queues a broadcast from the first GPU of rank `root`.
  virtual void broadcast(Call& call, std::span<std::byte* const> buffers, std::size_t bytes,
                         int root) = 0;
  /// As Call::wait, watching for errors: after one, the kernels may never end.
  virtual void wait(Call& call, std::string_view what, FunctionRef<bool()> done) = 0;
  /// Ends whatever is in flight, and frees the communicator. Takes a bounded time. This and wait
  /// may be called while another thread launches.
  virtual void abort() noexcept = 0;
};

/// A way to get payload to every rank that holds a copy of its own. All ranks of a job
/// use the same one.
class Transport {
 public:
  virtual ~Transport() = default;

  /// How bytes travel, in the words of SyncReport.
  virtual std::vector<std::string> names() const = 0;
  /// Whether it fills the target on this device. The rest get a peer copy afterwards.
  virtual bool fills(Device device, int root) const = 0;
  /// Whether each call costs so much that neighbouring blocks should become one extent.
  virtual bool prefers_long_extents() const = 0;
  virtual bool reaches_lent_arrays() const { return false; }

  /// Null unless it is NCCL.
  virtual GpuLinks* gpu_links() { return nullptr; }
  virtual GpuCollectives* gpu_collectives() { return nullptr; }

  virtual std::shared_ptr<Transfer> prepare(std::vector<Extent> extents) = 0;
  /// The clean way to end, when every rank is closing. Otherwise the destructor aborts.
  virtual void close(Call& call) = 0;
};

}  // namespace repliq::detail
