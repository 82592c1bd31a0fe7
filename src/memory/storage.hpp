#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "device/backend.hpp"
#include "memory/allocator.hpp"

namespace repliq::detail {

/// What keeps an Array's bytes alive, and knows of the queued work that uses them.
class Storage {
 public:
  virtual ~Storage() = default;
  /// The bytes are not reused before `event`, even if every Array has gone. Thread-safe.
  virtual void hold_until(Event event) noexcept = 0;
};

/// The events that some memory is held for. Finished ones are dropped now and then, so that a
/// long-lived array does not collect one for each use.
class Holds {
 public:
  void add(Event event) noexcept;
  /// For a destructor, when no other thread can add.
  void apply_to(Block& block) const noexcept;

 private:
  std::mutex mutex_;
  std::vector<Event> events_;
  std::size_t next_sweep_ = 8;
};

/// One block, as the storage of one array.
class BlockStorage final : public Storage {
 public:
  explicit BlockStorage(Block block) : block_(std::move(block)) {}
  ~BlockStorage() override { holds_.apply_to(block_); }

  std::byte* data() const noexcept { return block_.data(); }
  void hold_until(Event event) noexcept override { holds_.add(std::move(event)); }

 private:
  Block block_;
  Holds holds_;
};

/// Wraps `storage` so that dropping the result holds the bytes for the work then on `queue`.
std::shared_ptr<Storage> lease_to_queue(std::shared_ptr<Storage> storage,
                                        std::shared_ptr<Backend> backend, Queue queue);

}  // namespace repliq::detail
