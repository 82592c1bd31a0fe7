#include "store/working/buckets.hpp"

#include <algorithm>
#include <map>

#include "store/working/state.hpp"

namespace repliq::detail {
namespace {

/// Adds the bytes from `begin` to `end` of a strided array's values, which go to `offset`. Each
/// axis gives a block of whole rows at most, between a partial row at either end.
void add_pieces(std::vector<Bucket::Piece>& pieces, std::byte* start, ByteLayout layout,
                std::size_t begin, std::size_t end, std::size_t offset) {
  if (layout.axes.empty()) {
    Bucket::Piece* last = pieces.empty() ? nullptr : &pieces.back();
    if (last != nullptr && last->layout.axes.empty() &&
        last->start + last->bytes == start + begin && last->offset + last->bytes == offset) {
      last->layout.run_bytes = last->bytes += end - begin;
    } else {
      pieces.push_back({start + begin, {end - begin, {}}, offset, end - begin});
    }
    return;
  }
  const std::int64_t stride = layout.axes.back().stride;
  layout.axes.pop_back();
  std::size_t row_bytes = layout.run_bytes;
  for (const ByteLayout::Axis& axis : layout.axes) row_bytes *= axis.count;
  for (std::size_t bytes = 0; begin < end; begin += bytes, offset += bytes) {
    std::byte* row = start + static_cast<std::int64_t>(begin / row_bytes) * stride;
    const std::size_t within = begin % row_bytes;
    const std::size_t rows = within == 0 ? (end - begin) / row_bytes : 0;
    bytes = rows > 1 ? rows * row_bytes : std::min(row_bytes - within, end - begin);
    if (rows > 1) {
      pieces.push_back({row, layout, offset, bytes});
      pieces.back().layout.axes.push_back({static_cast<std::int64_t>(rows), stride});
    } else {
      add_pieces(pieces, row, layout, within, within + bytes, offset);
    }
  }
}

}  // namespace

Buckets::Buckets(const WorkingState& copy, std::size_t bucket_bytes)
    : backend_(copy.runtime->pools->shared_backend()), flat_(copy.flat()) {
  bucket_bytes = round_up(std::max(bucket_bytes, block_alignment), block_alignment);
  std::map<DType, std::vector<Bucket>> by_dtype;
  for (std::size_t index = 0; index < copy.buffers.size(); ++index) {
    const WorkingState::Buffer& buffer = copy.buffers[index];
    if (!can_combine(buffer.dtype)) continue;
    std::vector<Bucket>& buckets = by_dtype[buffer.dtype];
    const std::size_t end = buffer.offset + buffer.bytes;
    for (std::size_t at = buffer.offset, bytes = 0; at < end; at += bytes) {
      if (buckets.empty() || at >= buckets.back().offset + bucket_bytes)
        buckets.push_back({buffer.dtype, at, 0});
      Bucket& bucket = buckets.back();
      bytes = std::min(end, bucket.offset + bucket_bytes) - at;
      bucket.bytes = at + bytes - bucket.offset;
      bucket.buffers.push_back(index);
      room_ = std::max(room_, round_up(bucket.bytes, block_alignment));
      if (flat_ != nullptr) continue;
      add_pieces(bucket.pieces, static_cast<std::byte*>(buffer.array.mutable_data()),
                 byte_layout(buffer.array), at - buffer.offset, at - buffer.offset + bytes,
                 at - bucket.offset);
    }
  }
  for (auto& [dtype, buckets] : by_dtype) std::ranges::move(buckets, std::back_inserter(all_));
  std::ranges::sort(all_, std::greater(), [](const Bucket& bucket) {
    return std::pair(bucket.buffers.front(), bucket.offset);
  });
  if (flat_ == nullptr && !copy.device.is_host())
    slot_ = copy.runtime->pools->on(copy.device).allocate(room_);
}

void Buckets::load(const Bucket& bucket, std::byte* slot, Queue queue) const {
  for (const auto& [start, layout, offset, bytes] : bucket.pieces) {
    if (layout.axes.empty()) {
      backend_->copy(slot + offset, queue.device, {start, bytes}, queue.device, queue);
    } else {
      backend_->gather({slot + offset, bytes}, start, layout, queue);
    }
  }
}

void Buckets::store(const Bucket& bucket, const std::byte* slot, Queue queue) const {
  for (const auto& [start, layout, offset, bytes] : bucket.pieces) {
    if (layout.axes.empty()) {
      backend_->copy(start, queue.device, {slot + offset, bytes}, queue.device, queue);
    } else {
      backend_->scatter(start, layout, {slot + offset, bytes}, queue);
    }
  }
}

}  // namespace repliq::detail
