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

/// Pinned memory that queued copies use. It is not reused, by anyone, before they are done.
class PinnedSlot {
 public:
  PinnedSlot() = default;
  explicit PinnedSlot(Block block) : block_(std::move(block)) {}
  PinnedSlot(PinnedSlot&&) = default;
  PinnedSlot& operator=(PinnedSlot&&) = default;
  ~PinnedSlot() { block_.hold_until(busy_); }

  Bytes bytes() const noexcept { return block_.bytes(); }
  /// Queues copies by calling `enqueue`, and marks the slot busy until they are done.
  void use(Backend& backend, Queue queue, const std::function<void()>& enqueue);
  bool idle() const { return done(busy_); }
  void wait_until_idle() const { wait(busy_); }

 private:
  Block block_;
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
