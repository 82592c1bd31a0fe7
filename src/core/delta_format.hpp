#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.hpp"

// A delta cuts an array into tiles of 256 elements. It starts with one code for each tile: the
// number of its elements that changed, or whole_tile. The tiles' bodies follow: one byte for the
// position of each such element and then their new values, or else all the tile's values.
namespace repliq::detail {

inline constexpr std::size_t tile_elements = 256;
inline constexpr std::uint8_t whole_tile = 255;

struct DeltaShape {
  std::size_t elements;
  /// 1, 2, 4 or 8 bytes.
  std::size_t width;

  REPLIQ_HOST_DEVICE std::size_t tiles() const {
    return (elements + tile_elements - 1) / tile_elements;
  }
  REPLIQ_HOST_DEVICE std::size_t elements_in(std::size_t tile) const {
    const std::size_t left = elements - tile * tile_elements;
    return left < tile_elements ? left : tile_elements;
  }
  REPLIQ_HOST_DEVICE std::uint8_t code(std::size_t tile, std::size_t changed) const {
    return changed * (1 + width) < elements_in(tile) * width ? static_cast<std::uint8_t>(changed)
                                                             : whole_tile;
  }
  REPLIQ_HOST_DEVICE std::size_t body_bytes(std::size_t tile, std::uint8_t code) const {
    return code == whole_tile ? elements_in(tile) * width : code * (1 + width);
  }
};

/// Bodies are not aligned, and are mostly a few bytes long.
REPLIQ_HOST_DEVICE inline void copy_few(std::byte* target, const std::byte* source,
                                        std::size_t bytes) {
  for (std::size_t i = 0; i < bytes; ++i) target[i] = source[i];
}

/// Writes the changes in a tile's body over its old values.
REPLIQ_HOST_DEVICE inline void patch_tile(std::byte* values, const DeltaShape& shape,
                                          std::size_t tile, std::uint8_t code,
                                          const std::byte* body) {
  values += tile * tile_elements * shape.width;
  if (code == whole_tile) return copy_few(values, body, shape.body_bytes(tile, code));
  for (std::size_t i = 0; i < code; ++i) {
    const auto position = static_cast<std::size_t>(body[i]);
    if (position >= shape.elements_in(tile)) continue;  // Damaged, as the digest will show.
    copy_few(values + position * shape.width, body + code + i * shape.width, shape.width);
  }
}

}  // namespace repliq::detail
