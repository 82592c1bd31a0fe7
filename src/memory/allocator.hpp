#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include <repliq/memory.hpp>

#include "device/event.hpp"
#include "memory/heap.hpp"

namespace repliq::detail {

class Allocator;

/// Memory from an allocator, which it keeps alive. An empty block holds none.
class Block {
 public:
  Block() = default;
  Block(Block&& other) noexcept { swap(other); }
  Block& operator=(Block&& other) noexcept {
    Block(std::move(other)).swap(*this);
    return *this;
  }
  ~Block();

  explicit operator bool() const noexcept { return span_ != nullptr; }
  std::byte* data() const noexcept { return span_ != nullptr ? span_->start : nullptr; }
  /// What was asked for, rounded up to block_alignment.
  std::size_t size() const noexcept { return span_ != nullptr ? span_->bytes : 0; }
  std::span<std::byte> bytes() const noexcept { return {data(), size()}; }
  /// Whether one copy may run from the start of this block to the end of `next`.
  bool adjoins(const Block& next) const noexcept;

  /// Once dropped, the memory is not handed out again before `event`.
  void hold_until(Event event) noexcept;
  /// Keeps the first `bytes`, and returns the rest as a block of its own. Nothing may be using it.
  Block split(std::size_t bytes);

 private:
  friend class Allocator;
  void swap(Block& other) noexcept;

  std::shared_ptr<Allocator> allocator_;
  Span* span_ = nullptr;
  std::vector<Event> holds_;
};

/// A thread-safe caching allocator over any upstream. What it hands out is idle on every stream.
class Allocator : public std::enable_shared_from_this<Allocator> {
 public:
  /// `name` says what memory this is, in errors. Make it with make_shared.
  Allocator(std::string name, std::unique_ptr<Upstream> upstream, std::size_t limit);
  ~Allocator();

  /// Throws OutOfMemory, after waiting for pending blocks and giving up the cache.
  Block allocate(std::size_t bytes);
  /// Gives cached memory back to the upstream.
  void purge();
  MemoryStats stats();

 private:
  friend class Block;

  struct Pending {
    Span* span;
    std::vector<Event> holds;
  };

  Span* find_or_grow(std::size_t bytes);
  void release(Span* span, std::vector<Event> holds) noexcept;
  void collect_pending();
  void wait_for_pending(std::unique_lock<std::mutex>& lock);
  MemoryStats stats_while_locked() const;
  [[noreturn]] void throw_out_of_memory(std::size_t bytes) const;

  const std::string name_;
  const std::size_t limit_;
  std::mutex mutex_;
  Heap heap_;
  std::vector<Pending> pending_;
  std::size_t requests_since_collection_ = 0;
  MemoryStats stats_;
};

}  // namespace repliq::detail
