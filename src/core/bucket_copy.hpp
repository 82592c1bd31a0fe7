#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/byte_axis.hpp"
#include "core/combination.hpp"

// Copies between packed bytes and any number of arrays, by one GPU kernel that a table drives.
namespace repliq::detail {

inline constexpr std::size_t bucket_tile_bytes = 64 << 10;

/// The part of one array that one block of threads copies at a time.
struct BucketTile {
  /// Each axis at least doubles the size, so no array has more.
  static constexpr int most_axes = 64;

  std::byte* start;
  /// Its place in the job's slot. If the job has none, the address of the packed bytes.
  std::uint64_t offset;
  std::uint32_t bytes;
  /// The widest access, up to 8 bytes, for which all its addresses are aligned.
  std::uint32_t unit_bytes;
  // For a strided array: its layout from `start` on, and how many of its bytes come before these.
  const ByteAxis* axes;
  std::uint64_t axis_count;
  std::uint64_t run_bytes;
  std::uint64_t first;

  /// Where the tile's byte `at` lies in the array.
  REPLIQ_HOST_DEVICE std::byte* address_of(std::uint64_t at) const {
    if (axis_count == 0) return start + at;
    std::uint64_t rest = first + at;
    std::byte* address = start + divide(rest, run_bytes);
    for (std::uint64_t axis = 0; axis < axis_count; ++axis)
      address += static_cast<std::int64_t>(divide(rest, axes[axis].count)) * axes[axis].stride;
    return address;
  }
};

struct BucketCopy {
  bool to_slot;
  std::byte* slot;
  /// A table in pinned memory. Without one, the arrays are the `flat_bytes` at `flat`, which may be
  /// the slot itself.
  const BucketTile* tiles;
  std::size_t tile_count;
  std::byte* flat;
  std::size_t flat_bytes;
  DType dtype;
  /// Multiplies floats. At 1 every dtype keeps its bits, and at 0 even NaN becomes zero. On the way
  /// out of the slot, a finite value stays finite.
  double scale;
  /// Whether one side is host memory, for which a few blocks are enough to fill the link.
  bool crosses_to_host;

  REPLIQ_HOST_DEVICE std::byte* packed(const BucketTile& tile) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(slot) + tile.offset);
  }
  REPLIQ_HOST_DEVICE BucketTile tile(std::size_t index) const {
    if (tiles != nullptr) return tiles[index];
    const std::size_t offset = index * bucket_tile_bytes;
    const std::size_t left = flat_bytes - offset;
    const auto bytes =
        static_cast<std::uint32_t>(left < bucket_tile_bytes ? left : bucket_tile_bytes);
    return {flat + offset, offset, bytes, 1, nullptr, 0, 0, 0};
  }
};

template <class T>
REPLIQ_HOST_DEVICE T scale_element(T value, const BucketCopy& job) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    using Sum = decltype(widen(value));
    const auto scale = static_cast<Sum>(job.scale);
    const Sum given = widen(value);
    const Sum most = largest_finite<T>();
    Sum product = scale == 0 ? -Sum{} : given * scale;
    if (!job.to_slot && product > most && given <= most) product = most;
    if (!job.to_slot && product < -most && given >= -most) product = -most;
    return narrow<T>(product);
  }
}

template <class T>
REPLIQ_HOST_DEVICE void copy_tile(const BucketCopy& job, const BucketTile& tile, unsigned thread,
                                  unsigned threads) {
  using Vector = Lanes<T, vector_lanes<T, T>>;
  std::byte* const slot = job.packed(tile);
  const std::uintptr_t both =
      reinterpret_cast<std::uintptr_t>(slot) | reinterpret_cast<std::uintptr_t>(tile.start);
  const std::uint64_t vectors =
      tile.axis_count == 0 && both % sizeof(Vector) == 0 ? tile.bytes / sizeof(Vector) : 0;
  for (std::uint64_t index = thread; index < vectors; index += threads) {
    Vector vector = reinterpret_cast<const Vector*>(job.to_slot ? tile.start : slot)[index];
    for (T& lane : vector.lane) lane = scale_element(lane, job);
    reinterpret_cast<Vector*>(job.to_slot ? slot : tile.start)[index] = vector;
  }
  for (std::uint64_t at = vectors * sizeof(Vector) + thread * sizeof(T); at < tile.bytes;
       at += threads * sizeof(T)) {
    T* const in_array = reinterpret_cast<T*>(tile.address_of(at));
    T* const in_slot = reinterpret_cast<T*>(slot + at);
    *(job.to_slot ? in_slot : in_array) = scale_element(job.to_slot ? *in_array : *in_slot, job);
  }
}

/// What one of the `threads` of a tile's block does.
REPLIQ_HOST_DEVICE inline void bucket_thread(const BucketCopy& job, const BucketTile& tile,
                                             unsigned thread, unsigned threads) {
  if (job.scale != 1) {
    if (job.dtype == DType::f16) return copy_tile<Half>(job, tile, thread, threads);
    if (job.dtype == DType::bf16) return copy_tile<BFloat>(job, tile, thread, threads);
    if (job.dtype == DType::f32) return copy_tile<float>(job, tile, thread, threads);
    return copy_tile<double>(job, tile, thread, threads);
  }
  if (tile.unit_bytes == 1) return copy_tile<std::uint8_t>(job, tile, thread, threads);
  if (tile.unit_bytes == 2) return copy_tile<std::uint16_t>(job, tile, thread, threads);
  if (tile.unit_bytes == 4) return copy_tile<std::uint32_t>(job, tile, thread, threads);
  return copy_tile<std::uint64_t>(job, tile, thread, threads);
}

}  // namespace repliq::detail
