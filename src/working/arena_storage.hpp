#pragma once

#include <memory>
#include <utility>

#include "core/abandon.hpp"
#include "memory/pools.hpp"
#include "memory/storage.hpp"

namespace repliq::detail {

/// A working copy's block in the shared arena, where the node's other ranks write it. It outlasts
/// its last array for as long as a forked child can read it.
class ArenaStorage final : public Storage {
 public:
  /// `pages` are the whole pages of the block that are in use.
  ArenaStorage(std::shared_ptr<Pools> pools, Block block, Bytes pages)
      : pools_(std::move(pools)),
        forks_before_(pools_->children()->forks()),
        block_(std::move(block)),
        pages_(pages) {}
  ~ArenaStorage() override {
    if (is_withdrawn_) restore(false);
    if (is_withdrawn_) {
      abandon(std::make_shared<Block>(std::move(block_)));
    } else {
      pools_->children()->keep(forks_before_, std::move(block_));
    }
  }

  /// Only hosts have an arena, and their work is done when its call returns.
  void hold_until(Event /*event*/) noexcept override {}

  /// Puts private zeros in the place of the pages. The storage must then be kept for as long as
  /// another rank may write them.
  void withdraw() noexcept {
    SharedArena::withdraw(pages_);
    is_withdrawn_ = true;
  }
  /// Shares them again if it can. No other thread may be using them.
  void restore(bool keeps_values) noexcept {
    is_withdrawn_ = !pools_->arena()->restore(pages_, keeps_values);
  }
  bool is_withdrawn() const noexcept { return is_withdrawn_; }

 private:
  std::shared_ptr<Pools> pools_;
  std::uint64_t forks_before_;
  Block block_;
  Bytes pages_;
  bool is_withdrawn_ = false;
};

}  // namespace repliq::detail
