#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

/// From one bit for each byte, keeps the first of each element that has any.
template <std::size_t width>
std::uint64_t per_element(std::uint64_t bits) {
  for (std::size_t shift = 1; shift < width; shift *= 2) bits |= bits >> shift;
  return bits & ~std::uint64_t{0} / ((1U << width) - 1);
}

template <std::size_t width>
std::size_t find(const std::byte* now, const std::byte* base, std::size_t elements,
                 std::span<std::byte> out) {
  constexpr std::size_t tile_bytes = tile_elements * width;
  constexpr std::size_t tile_words = tile_bytes / 64;
  constexpr std::size_t tiles_at_once = 16;
  const DeltaShape shape{elements, width};
  std::array<std::uint64_t, tiles_at_once * tile_words> differences{};
  std::array<std::uint8_t, tile_elements> positions{};
  std::size_t used = shape.tiles();
  if (used > out.size()) return 0;

  for (std::size_t tile = 0; tile < shape.tiles(); ++tile, now += tile_bytes, base += tile_bytes) {
    if (tile % tiles_at_once == 0) {
      const std::size_t left = elements * width - tile * tile_bytes;
      compare_bytes(now, base, std::min(left, tiles_at_once * tile_bytes), differences);
    }
    std::size_t changed = 0;
    for (std::size_t word = 0; word < tile_words; ++word) {
      std::uint64_t bits =
          per_element<width>(differences[tile % tiles_at_once * tile_words + word]);
      for (; bits != 0; bits &= bits - 1) {
        positions[changed++] =
            static_cast<std::uint8_t>((64 * word + std::countr_zero(bits)) / width);
      }
    }
    const std::uint8_t code = shape.code(tile, changed);
    std::byte* body = out.data() + used;
    if ((used += shape.body_bytes(tile, code)) > out.size()) return 0;
    out[tile] = std::byte{code};
    if (code == whole_tile) {
      std::memcpy(body, now, shape.body_bytes(tile, code));
      continue;
    }
    for (std::size_t i = 0; i < changed; ++i) {
      body[i] = std::byte{positions[i]};
      std::memcpy(body + changed + i * width, now + positions[i] * width, width);
    }
  }
  return used;
}

}  // namespace

std::size_t find_delta_bytes(const std::byte* now, const std::byte* base, DeltaShape shape,
                             std::span<std::byte> out) {
  constexpr std::array by_width{find<1>, find<2>, find<4>, find<8>};
  return by_width.at(std::countr_zero(shape.width))(now, base, shape.elements, out);
}

void apply_delta_bytes(std::byte* target, const std::byte* base, DeltaShape shape,
                       std::span<const std::byte> delta) {
  // Through the cache, since the changes and then the digest come back to these bytes.
  constexpr std::size_t tiles_at_once = 16;
  const std::byte* body = delta.data() + shape.tiles();
  for (std::size_t tile = 0; tile < shape.tiles(); ++tile) {
    if (tile % tiles_at_once == 0) {
      const std::size_t first = tile * tile_elements;
      const std::size_t count = std::min(shape.elements - first, tiles_at_once * tile_elements);
      std::memcpy(target + first * shape.width, base + first * shape.width, count * shape.width);
    }
    const auto code = static_cast<std::uint8_t>(delta[tile]);
    patch_tile(target, shape, tile, code, body);
    body += shape.body_bytes(tile, code);
  }
}

}  // namespace repliq::detail
