#include "working/buckets.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "device/host/kernels.hpp"
#include "working/state.hpp"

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

bool has_integers(const Bucket& bucket) {
  return arithmetic_of(bucket.dtype) == Arithmetic::integer;
}

/// An element is final only once every array that has it is.
void add_overlapping_buffers(Bucket& bucket, const WorkingState& copy) {
  std::set<std::size_t> overlaps;
  for (const std::size_t index : bucket.buffers) {
    if (const std::optional<std::size_t> overlap = copy.buffers[index].overlap)
      overlaps.insert(*overlap);
  }
  const std::set own(bucket.buffers.begin(), bucket.buffers.end());
  for (const std::size_t overlap : overlaps) {
    std::ranges::copy_if(copy.overlaps[overlap].members, std::back_inserter(bucket.buffers),
                         [&](std::size_t index) { return !own.contains(index); });
  }
}

}  // namespace

Buckets::Buckets(const WorkingState& copy, std::size_t bucket_bytes, BucketKind kind)
    : backend_(copy.local->pools->shared_backend()),
      kind_(kind),
      flat_(kind == BucketKind::staged_bytes ? nullptr : copy.flat()) {
  const bool opaque = kind != BucketKind::numbers;
  std::map<DType, std::vector<Bucket>> by_dtype;
  for (std::size_t index = 0; index < copy.buffers.size(); ++index) {
    const WorkingState::Buffer& buffer = copy.buffers[index];
    const bool shares = buffer.overlap && !opaque;
    const std::size_t end = buffer.offset + (shares ? buffer.share.size() : buffer.bytes);
    if (end == buffer.offset) continue;
    const DType dtype = opaque                       ? opaque_bytes
                        : buffer.dtype == DType::c64 ? DType::f32
                                                     : buffer.dtype;
    if (!copy.device.is_host() &&
        reinterpret_cast<std::uintptr_t>(buffer.array.data()) % element_bytes(dtype) != 0)
      reject("array {} is not aligned to the size of its elements", quote(buffer.names.front()));
    const std::size_t widening = partial_sum_bytes(dtype) / element_bytes(dtype);
    // Its partial sums take no more than twice the bucket size.
    const std::size_t limit =
        round_up(std::max(bucket_bytes / ceil_div(widening, 2), block_alignment), block_alignment);
    std::vector<Bucket>& buckets = by_dtype[buffer.dtype];
    for (std::size_t at = buffer.offset, bytes = 0; at < end; at += bytes) {
      if (buckets.empty() || at >= buckets.back().offset + limit) buckets.push_back({dtype, at, 0});
      Bucket& bucket = buckets.back();
      bytes = std::min(end, bucket.offset + limit) - at;
      bucket.bytes = at + bytes - bucket.offset;
      bucket.buffers.push_back(index);
      room_ = std::max(room_, round_up(bucket.bytes, block_alignment));
      room_for_sums_ = std::max(room_for_sums_, round_up(bucket.bytes * widening, block_alignment));
      if (flat_ != nullptr) continue;
      add_pieces(
          bucket.pieces,
          shares ? buffer.share.data() : static_cast<std::byte*>(buffer.array.mutable_data()),
          shares ? ByteLayout{buffer.share.size(), {}} : byte_layout(buffer.array),
          at - buffer.offset, at - buffer.offset + bytes, at - bucket.offset);
    }
  }
  for (auto& [dtype, buckets] : by_dtype) std::ranges::move(buckets, std::back_inserter(all_));
  std::ranges::sort(all_, std::greater(), [](const Bucket& bucket) {
    return std::tuple(!has_integers(bucket), bucket.buffers.front(), bucket.offset);
  });
  floats_ = std::ranges::find_if(all_, has_integers) - all_.begin();
  for (Bucket& bucket : copy.overlaps.empty() ? std::span<Bucket>() : all_)
    add_overlapping_buffers(bucket, copy);
  for (Bucket& bucket : all_) bucket.position = &bucket - all_.data();
  if (flat_ != nullptr || copy.device.is_host() || all_.empty()) return;
  slots_ = copy.local->pools->on(copy.device).allocate(std::min(most_slots, all_.size()) * room_);
  make_table(*copy.local->pools);
}

Buckets::~Buckets() {
  for (const Event& use : last_uses_) {
    slots_.hold_until(use);
    table_.hold_until(use);
  }
}

void Buckets::make_table(Pools& pools) {
  std::vector<TileTable::Piece> pieces;
  for (const Bucket& bucket : all_) {
    for (const auto& [start, layout, offset, bytes] : bucket.pieces)
      pieces.push_back({start, layout, 0, bytes, offset});
  }
  table_ = TileTable(pools, pieces);
  std::span<const BucketTile> rest = table_.tiles();
  for (Bucket& bucket : all_) {
    std::size_t count = 0;
    for (const Bucket::Piece& piece : bucket.pieces) count += TileTable::tiles_for(piece.bytes);
    bucket.tiles = std::exchange(rest, rest.subspan(count)).first(count);
  }
}

void Buckets::load(const Bucket& bucket, std::byte* slot, Queue queue, double scale) const {
  // Whatever lay between the pieces could overflow when it is added up.
  if (has_integers(bucket) && bucket.pieces.size() > 1)
    backend_->fill(slot, {bucket.bytes, {}}, bucket.bytes, 0, queue);
  copy(bucket, true, slot, queue, scale);
}

void Buckets::store(const Bucket& bucket, std::byte* slot, Queue queue, double scale) const {
  copy(bucket, false, slot, queue, scale);
}

void Buckets::copy(const Bucket& bucket, bool to_slot, std::byte* slot, Queue queue,
                   double scale) const {
  std::byte* const flat = flat_ != nullptr ? flat_ + bucket.offset : nullptr;
  if (flat == slot && scale == 1) return;
  if (!backend_->is_host()) {
    const std::size_t tiles =
        flat != nullptr ? TileTable::tiles_for(bucket.bytes) : bucket.tiles.size();
    return backend_->copy_bucket(
        {to_slot, slot, bucket.tiles.data(), tiles, flat, bucket.bytes, bucket.dtype, scale, false},
        queue);
  }
  const auto copy_piece = [&](const Bucket::Piece& piece) {
    const Bytes in_slot(slot + piece.offset, piece.bytes);
    if (piece.layout.axes.empty()) {
      // Staged bytes are next read on another core, or not for long.
      (kind_ == BucketKind::staged_bytes ? stream_bytes : copy_bytes)(
          to_slot ? in_slot.data() : piece.start,
          to_slot ? Bytes(piece.start, piece.bytes) : in_slot);
    } else if (to_slot) {
      backend_->gather(in_slot, piece.start, piece.layout, queue);
    } else {
      backend_->scatter(piece.start, piece.layout, in_slot, queue);
    }
  };
  if (flat != nullptr) copy_piece({flat, {}, 0, bucket.bytes});
  std::ranges::for_each(bucket.pieces, copy_piece);
}

}  // namespace repliq::detail
