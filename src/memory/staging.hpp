#pragma once

#include <array>
#include <cstddef>
#include <functional>

#include "core/units.hpp"
#include "memory/pools.hpp"

// Copies between ordinary host memory and a GPU go through pinned memory of our own, so that they
// neither stall other streams nor read the caller's bytes after the call.
namespace repliq::detail {

inline constexpr std::size_t staging_bytes = 2 * mib;

/// Where a chunk lies between a device and a file or a network: pinned memory, which is not reused
/// by anyone before the copies that were queued on it are done. A slot without memory leaves the
/// chunk in its place, as is right for the host.
class PinnedSlot {
 public:
  PinnedSlot() = default;
  PinnedSlot(Pools& pools, std::size_t bytes)
      : backend_(&pools.backend()), block_(pools.pinned().allocate(bytes)) {}
  PinnedSlot(PinnedSlot&&) = default;
  PinnedSlot& operator=(PinnedSlot&&) = default;
  ~PinnedSlot() { block_.hold_until(busy_); }

  Bytes bytes() const noexcept { return block_.bytes(); }
  /// Gives back the memory past `bytes`, before any copy is queued.
  void shrink_to(std::size_t bytes) { block_.split(bytes); }
  /// Queues a copy to `offset` here. Returns where the bytes are to be read once the slot is idle.
  ConstBytes download(ConstBytes source, Queue queue, std::size_t offset = 0);
  /// Where the bytes for `target` are to be written, before they are uploaded.
  Bytes room_for(Bytes target) const { return block_ ? bytes().first(target.size()) : target; }
  /// Queues a copy from `offset` here.
  void upload(Bytes target, Queue queue, std::size_t offset = 0);
  bool idle() const { return done(busy_); }
  void wait_until_idle() const { wait(busy_); }

 private:
  void copy(std::byte* target, Device to, ConstBytes source, Device from, Queue queue);

  Backend* backend_ = nullptr;
  Block block_;
  Queue last_queue_;
  Event busy_;
};

/// Sends host bytes to one GPU on its upload lane, filling one slot while the other drains. Small
/// uploads share a slot. For one thread at a time.
class Uploader {
 public:
  /// Writes the bytes that start at `offset` of the upload.
  using Reader = std::function<void(std::size_t offset, Bytes out)>;

  Uploader(Pools& pools, Device device);
  ~Uploader();
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;

  Queue queue() const noexcept { return queue_; }
  /// On return, `read` has been called for all of `target`, and the copies are queued.
  void upload(Bytes target, const Reader& read);

 private:
  Bytes next_room(std::size_t bytes);

  Pools& pools_;
  Queue queue_;
  std::array<Block, 2> slots_;
  std::size_t used_ = 0;
  Event other_slot_drained_;
};

/// Gives `consume` the bytes of a GPU's `source` in order, a slot at a time, with the next slot on
/// its way meanwhile. The source must be ready.
void download(Pools& pools, ConstBytes source, Device device,
              const std::function<void(ConstBytes)>& consume);

}  // namespace repliq::detail
