#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "core/unique_handle.hpp"
#include "device/event.hpp"
#include "device/host/pages.hpp"
#include "device/host/shared_mapping.hpp"
#include "device/upstream.hpp"
#include "memory/block_locks.hpp"
#include "memory/page_pins.hpp"

namespace repliq::detail {

/// Host memory that one rank allocates from and writes, and its node's other ranks read in place.
///
/// It is one sparse memfd, mapped whole by everyone, so growing it takes no further descriptor or
/// mapping, /dev/shm does not limit it, and it ends with the last process. After the payload comes
/// one counter of borrowers for each address at which a block can start, and then the
/// counters of its PagePins.
class SharedArena : public std::enable_shared_from_this<SharedArena> {
 public:
  /// A new arena, for one of `node_ranks` ranks that will each map all the others'.
  static std::shared_ptr<SharedArena> create(std::size_t node_ranks);
  /// Another rank's arena.
  static std::shared_ptr<SharedArena> open(Descriptor file);

  int descriptor() const noexcept { return file_.get(); }
  std::size_t offset_of(const std::byte* block) const noexcept {
    return static_cast<std::size_t>(block - range_.data());
  }

  /// For the owner: the memory for its allocator.
  std::unique_ptr<Upstream> upstream(int threads);
  /// For the owner: happens when no other rank is borrowing `block`. Null if none is now.
  Event returned(const std::byte* block);
  /// For the others: the block at `offset`, kept from reuse while the result lives. The owner must
  /// be holding the block during this call.
  std::shared_ptr<std::byte> borrow(std::size_t offset, std::size_t bytes);
  /// The same in two steps, for an owner that does not wait: any rank that holds the block lends
  /// it, and the one that it tells accepts.
  void lend(std::size_t offset) { borrowers(offset).fetch_add(1, std::memory_order_acquire); }
  std::shared_ptr<std::byte> accept(std::size_t offset, std::size_t bytes);

  /// The same two steps between processes that may die at any time. The lender locks blocks, and
  /// passes on the descriptor of those locks. The borrower closes that once it has its own.
  std::unique_ptr<BlockLocks> new_locks();
  std::shared_ptr<std::byte> borrow_with_lock(std::size_t offset, std::size_t bytes);
  /// From now on this process's loans are locks too, and its own blocks wait for those of others.
  void expect_locks() noexcept { has_locks_ = true; }
  /// Whether `file` is this arena's.
  bool is_in(int file) const noexcept;

  bool contains(const std::byte* address) const noexcept {
    return reinterpret_cast<std::uintptr_t>(address) -
               reinterpret_cast<std::uintptr_t>(range_.data()) <
           capacity_;
  }
  /// A copy of `bytes` that takes memory only for the pages that are written. The rest follow the
  /// original, which must be held meanwhile. Null once such copies take half of the mappings that
  /// the process may have.
  std::shared_ptr<std::byte> map_privately(std::span<const std::byte> bytes) const;
  /// The same bytes at an address where nothing can write them.
  const std::byte* read_only(const std::byte* address) const noexcept {
    return is_own_ ? twin_.data() + offset_of(address) : address;
  }

  /// For the others, when they help to fill a block. It is a second mapping, so that loans stay
  /// read-only.
  std::byte* writable(std::size_t offset) const noexcept { return twin_.data() + offset; }
  std::optional<std::size_t> offset_in_either_mapping(const std::byte* address) const noexcept {
    if (contains(address)) return offset_of(address);
    const std::uintptr_t offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(twin_.data());
    return offset < capacity_ ? std::optional(offset) : std::nullopt;
  }
  PagePins& pins() noexcept { return pins_; }
  /// For the owner: puts private zeros in the place of whole pages that others may still write.
  /// They must not be freed before `restore`.
  static void withdraw(std::span<std::byte> pages) noexcept;
  /// Shares them again, with the values that they have now if those matter. Says whether it could.
  bool restore(std::span<std::byte> pages, bool keeps_values) const noexcept;

 private:
  class Pages;
  class Returned;

  SharedArena(Descriptor file, std::size_t capacity, bool is_own);
  void require_inside(std::size_t offset, std::size_t bytes) const;
  std::atomic_ref<std::uint32_t> borrowers(std::size_t offset) const noexcept;

  Descriptor file_;
  std::size_t capacity_;
  bool is_own_;
  /// The owner can write the payload in the first, and the others in the second.
  AddressRange range_;
  AddressRange twin_;
  std::vector<std::unique_ptr<ForkHook>> mappings_;
  PagePins pins_;
  /// Only then need its owner look for locks.
  std::atomic<bool> has_locks_ = false;
  std::once_flag locks_made_;
  std::unique_ptr<BlockLocks> own_locks_;
};

}  // namespace repliq::detail
