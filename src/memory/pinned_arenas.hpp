#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/fail.hpp"
#include "memory/reclaimers.hpp"
#include "memory/shared_arena.hpp"

namespace repliq::detail {

/// The shared arenas that a rank's GPUs read and write, its own and others'. Thread-safe.
class PinnedArenas final : public Reclaimable {
 public:
  void add(const std::shared_ptr<SharedArena>& arena) {
    const std::lock_guard lock(mutex_);
    std::erase_if(arenas_,
                  [&](const auto& known) { return known.expired() || known.lock() == arena; });
    arenas_.push_back(arena);
  }

  /// The address at which kernels can use a host replica's bytes. One that lies in no arena is in
  /// pinned memory already.
  std::byte* pin(Backend& backend, Bytes bytes) {
    if (home_.is_forked())
      reject("cannot use a GPU in a process that was forked from its context's");
    for (const auto& arena : all()) {
      if (const auto offset = arena->offset_in_either_mapping(bytes.data()))
        return arena->pins().pin(backend, *offset, bytes.size());
    }
    return bytes.data();
  }

  void purge() override {
    if (home_.is_forked()) return;
    for (const auto& arena : all()) arena->pins().unpin_retired();
  }

 private:
  std::vector<std::shared_ptr<SharedArena>> all() {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<SharedArena>> alive;
    for (const auto& known : arenas_) {
      if (auto arena = known.lock()) alive.push_back(std::move(arena));
    }
    return alive;
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<SharedArena>> arenas_;
  HomeProcess home_;
};

}  // namespace repliq::detail
