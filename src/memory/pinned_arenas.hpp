#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/fail.hpp"
#include "memory/reclaimers.hpp"
#include "memory/shared_arena.hpp"

namespace repliq::detail {

/// The shared arenas that a rank has mapped, its own and others', which its GPUs read and write.
/// Thread-safe.
class PinnedArenas final : public Reclaimable {
 public:
  void add(const std::shared_ptr<SharedArena>& arena) {
    const std::lock_guard lock(mutex_);
    std::erase_if(arenas_,
                  [&](const auto& known) { return known.expired() || known.lock() == arena; });
    arenas_.push_back(arena);
  }

  /// The one that `address` lies in, or null.
  std::shared_ptr<SharedArena> holding(const std::byte* address) {
    for (const auto& arena : all()) {
      if (arena->contains(address)) return arena;
    }
    return nullptr;
  }
  /// The one whose file this is, which is mapped and added if it is new.
  std::shared_ptr<SharedArena> open(int file) {
    for (const auto& arena : all()) {
      if (arena->is_in(file)) return arena;
    }
    std::shared_ptr<SharedArena> arena = SharedArena::open(reopen(file));
    add(arena);
    return arena;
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
