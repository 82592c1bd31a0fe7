#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "memory/pools.hpp"

namespace repliq::detail {

/// The table that drives the bucket kernel. It lies in pinned memory, and so takes none on a GPU.
class TileTable {
 public:
  /// The `bytes` of an array's values that come after its `first`.
  struct Piece {
    std::byte* start;
    ByteLayout layout;
    std::size_t first;
    std::size_t bytes;
    /// As BucketTile::offset.
    std::uint64_t offset;
  };

  static std::size_t tiles_for(std::size_t bytes) { return ceil_div(bytes, bucket_tile_bytes); }

  TileTable() = default;
  TileTable(Pools& pools, std::span<const Piece> pieces);

  /// Those of each piece in turn.
  std::span<const BucketTile> tiles() const noexcept { return tiles_; }
  void hold_until(Event event) noexcept { block_.hold_until(std::move(event)); }

 private:
  Block block_;
  std::span<const BucketTile> tiles_;
};

}  // namespace repliq::detail
