#include "memory/block.hpp"

#include "core/units.hpp"
#include "memory/caching_allocator.hpp"

namespace repliq::detail {

Block::~Block() {
  if (span_ == nullptr) return;
  const std::lock_guard lock(allocator_->mutex_);
  allocator_->release(span_, std::move(holds_));
}

bool Block::adjoins(const Block& next) const noexcept {
  return *this && next && span_->segment == next.span_->segment && span_->end() == next.data();
}

void Block::hold_until(Event event) noexcept {
  if (!event || span_ == nullptr) return;
  try {
    holds_.push_back(std::move(event));
  } catch (const std::bad_alloc&) {
    span_ = nullptr;  // Leaking it is safe, and reusing it early is not.
  }
}

void Block::leave_stream() noexcept {
  if (span_ == nullptr || span_->home == nullptr) return;
  const std::lock_guard lock(allocator_->mutex_);
  allocator_->free_.leave(*std::exchange(span_->home, nullptr));
}

Block Block::split(std::size_t bytes) {
  bytes = round_up(bytes, block_alignment);
  if (bytes == 0) return std::move(*this);
  Block rest;
  if (bytes >= size()) return rest;
  const std::lock_guard lock(allocator_->mutex_);
  rest.span_ = allocator_->heap_.split(span_, bytes);
  rest.allocator_ = allocator_;
  return rest;
}

void Block::swap(Block& other) noexcept {
  allocator_.swap(other.allocator_);
  std::swap(span_, other.span_);
  holds_.swap(other.holds_);
}

}  // namespace repliq::detail
