#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "device/event.hpp"
#include "memory/span_list.hpp"

namespace repliq::detail {

class CachingAllocator;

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
  /// At least what was asked for, and a multiple of block_alignment.
  std::size_t size() const noexcept { return span_ != nullptr ? span_->bytes : 0; }
  std::span<std::byte> bytes() const noexcept { return {data(), size()}; }
  /// Whether one copy may run from the start of this block to the end of `next`.
  bool adjoins(const Block& next) const noexcept;

  /// Once dropped, the memory is not handed out again before `event`.
  void hold_until(Event event) noexcept;
  /// Lets the block outlive the stream that it was allocated for. From now on, only its holds keep
  /// it from reuse.
  void leave_stream() noexcept;
  /// Keeps the first `bytes`, and returns the rest as a block of its own. It must be idle.
  Block split(std::size_t bytes);

 private:
  friend class CachingAllocator;
  void swap(Block& other) noexcept;

  std::shared_ptr<CachingAllocator> allocator_;
  Span* span_ = nullptr;
  std::vector<Event> holds_;
};

}  // namespace repliq::detail
