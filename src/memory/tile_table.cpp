#include "memory/tile_table.hpp"

#include <algorithm>
#include <bit>

namespace repliq::detail {
namespace {

std::uint32_t widest_unit(const TileTable::Piece& piece) {
  std::uint64_t offsets = sizeof(std::uint64_t) | reinterpret_cast<std::uintptr_t>(piece.start) |
                          piece.first | piece.bytes | piece.offset;
  for (const ByteAxis& axis : piece.layout.axes) offsets |= axis.stride | piece.layout.run_bytes;
  return 1U << std::countr_zero(offsets);
}

}  // namespace

TileTable::TileTable(Pools& pools, std::span<const Piece> pieces) {
  std::size_t tile_count = 0;
  std::size_t axis_count = 0;
  for (const Piece& piece : pieces) {
    tile_count += tiles_for(piece.bytes);
    axis_count += piece.layout.axes.size();
  }
  block_ = pools.pinned().allocate(tile_count * sizeof(BucketTile) + axis_count * sizeof(ByteAxis));
  auto* tile = reinterpret_cast<BucketTile*>(block_.data());
  auto* axes = reinterpret_cast<ByteAxis*>(tile + tile_count);
  tiles_ = {tile, tile_count};
  for (const Piece& piece : pieces) {
    const std::size_t count = piece.layout.axes.size();
    const std::uint32_t unit = widest_unit(piece);
    for (std::size_t at = 0; at < piece.bytes; at += bucket_tile_bytes) {
      const auto bytes = static_cast<std::uint32_t>(std::min(bucket_tile_bytes, piece.bytes - at));
      const std::size_t first = piece.first + at;
      *tile++ = {piece.start + (count == 0 ? first : 0),
                 piece.offset + at,
                 bytes,
                 unit,
                 count == 0 ? nullptr : axes,
                 count,
                 piece.layout.run_bytes,
                 first};
    }
    axes = std::ranges::copy(piece.layout.axes, axes).out;
  }
}

}  // namespace repliq::detail
