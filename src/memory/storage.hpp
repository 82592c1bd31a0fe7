#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <repliq/array.hpp>

#include "core/expiry.hpp"
#include "core/thread_serial.hpp"
#include "device/backend.hpp"
#include "memory/block.hpp"

namespace repliq::detail {

/// What keeps an Array's bytes alive, and knows of the queued work that uses them. Thread-safe.
class Storage {
 public:
  virtual ~Storage() = default;
  /// The bytes are not reused before `event`, even if every Array has gone.
  virtual void hold_until(Event event) noexcept = 0;
  /// The queue whose work the bytes outlast without a hold, and on which their last owner's work
  /// may still be waiting.
  virtual std::optional<Queue> home() const noexcept { return std::nullopt; }
  /// For memory that has left its home: the end of the work there.
  virtual Event left_home() const noexcept { return nullptr; }
  /// The end of the work that is at its home now, or was when it left.
  Event home_work(Backend& backend) const;
  virtual bool pinned() const noexcept { return false; }
};

/// A queue as the thread that made this meant it.
class ThreadQueue {
 public:
  explicit ThreadQueue(Queue queue) : queue_(queue) {}
  Queue get() const noexcept {
    return thread_ == thread_serial() ? queue_ : for_any_thread(queue_);
  }

 private:
  Queue queue_;
  std::uint64_t thread_ = thread_serial();
};

/// The events that some memory is held for. Finished ones are dropped now and then, so that a
/// long-lived array does not collect one for each use.
class Holds {
 public:
  void add(Event event) noexcept;
  void apply_to(Block& block) const noexcept;
  std::vector<Event> take() noexcept;

 private:
  mutable std::mutex mutex_;
  std::vector<Event> events_;
  std::size_t next_sweep_ = 8;
};

/// One block, as the storage of one array.
class BlockStorage final : public Storage, public Expiry {
 public:
  explicit BlockStorage(Block block) : block_(std::move(block)) {}
  /// For a block of the queue's GPU, allocated for its stream, or for pinned memory that it uses.
  BlockStorage(Block block, std::shared_ptr<Backend> backend, Queue queue, bool pinned);
  ~BlockStorage() override { release(); }

  std::byte* data() const noexcept { return block_.data(); }
  /// Frees the block now, unless that was done before.
  bool release() noexcept;

  void hold_until(Event event) noexcept override { holds_.add(std::move(event)); }
  std::optional<Queue> home() const noexcept override;
  bool pinned() const noexcept override { return pinned_; }
  std::string cause() const override { return "has been collected"; }

 private:
  Block block_;
  Holds holds_;
  std::shared_ptr<Backend> backend_;
  ThreadQueue queue_{{}};
  bool pinned_ = false;
};

/// Wraps `storage` so that dropping the result holds the bytes for the work then on `queue`.
std::shared_ptr<Storage> lease_to_queue(std::shared_ptr<Storage> storage,
                                        std::shared_ptr<Backend> backend, Queue queue);

/// Happens after the work so far on the array's home, which its last owner's is a part of.
Event home_work(Backend& backend, const Array& array);
/// Before work that writes the array: makes `queue` wait for that.
void follow_home(Backend& backend, const Array& array, Queue queue);
/// After work that uses the array: holds the memory until that is done.
void note_use(Backend& backend, const Array& array, Queue queue) noexcept;

}  // namespace repliq::detail
