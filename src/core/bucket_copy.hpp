#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/byte_axis.hpp"
#include "core/combination.hpp"

// Copies between a bucket's slot and all the arrays that have a part in it, by one GPU kernel.
namespace repliq::detail {

inline constexpr std::size_t bucket_tile_bytes = 32 << 10;

/// The part of one array that one block of threads copies.
struct BucketTile {
  std::byte* start;
  /// Its place in the slot.
  std::uint64_t offset;
  std::uint64_t bytes;
  // For a strided array: its layout from `start` on, and how many of its bytes come before these.
  const ByteAxis* axes = nullptr;
  std::uint64_t axis_count = 0;
  std::uint64_t run_bytes = 0;
  std::uint64_t first = 0;

  /// Where the tile's byte `at` lies in the array.
  REPLIQ_HOST_DEVICE std::byte* address_of(std::uint64_t at) const {
    if (axis_count == 0) return start + at;
    std::byte* address = start + (first + at) % run_bytes;
    auto rest = static_cast<std::int64_t>((first + at) / run_bytes);
    for (std::uint64_t axis = 0; axis < axis_count; rest /= axes[axis++].count)
      address += rest % axes[axis].count * axes[axis].stride;
    return address;
  }
};

struct BucketCopy {
  bool to_slot;
  std::byte* slot;
  /// A table on the device. Without one, the arrays are the `flat_bytes` at `flat`, which may be
  /// the slot itself.
  const BucketTile* tiles;
  std::size_t tile_count;
  std::byte* flat;
  std::size_t flat_bytes;
  DType dtype;
  std::size_t element_bytes;
  /// Multiplies floats. At 1 every dtype keeps its bits, and at 0 even NaN becomes zero. On the way
  /// out of the slot, a finite value stays finite.
  double scale;

  REPLIQ_HOST_DEVICE BucketTile tile(std::size_t index) const {
    if (tiles != nullptr) return tiles[index];
    const std::size_t offset = index * bucket_tile_bytes;
    const std::size_t left = flat_bytes - offset;
    return {flat + offset, offset, left < bucket_tile_bytes ? left : bucket_tile_bytes};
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
  struct alignas(16) Vector {
    T lanes[16 / sizeof(T)];  // NOLINT(modernize-avoid-c-arrays)
  };
  std::byte* const slot = job.slot + tile.offset;
  const std::uintptr_t both =
      reinterpret_cast<std::uintptr_t>(slot) | reinterpret_cast<std::uintptr_t>(tile.start);
  const std::uint64_t vectors =
      tile.axis_count == 0 && both % sizeof(Vector) == 0 ? tile.bytes / sizeof(Vector) : 0;
  for (std::uint64_t index = thread; index < vectors; index += threads) {
    Vector vector = reinterpret_cast<const Vector*>(job.to_slot ? tile.start : slot)[index];
    for (T& lane : vector.lanes) lane = scale_element(lane, job);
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
  if (job.element_bytes == 1) return copy_tile<std::uint8_t>(job, tile, thread, threads);
  if (job.element_bytes == 2) return copy_tile<std::uint16_t>(job, tile, thread, threads);
  if (job.element_bytes == 4) return copy_tile<std::uint32_t>(job, tile, thread, threads);
  return copy_tile<std::uint64_t>(job, tile, thread, threads);
}

}  // namespace repliq::detail
