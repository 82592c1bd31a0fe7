#pragma once

#include <cstddef>
#include <limits>
#include <span>

namespace repliq::detail {

/// Every block starts and ends on a multiple of this, as memory from cudaMalloc does.
inline constexpr std::size_t block_alignment = 256;

/// Where an allocator gets its memory. The allocator makes one call at a time.
class Upstream {
 public:
  virtual ~Upstream() = default;

  /// The addresses that the allocator may fill piece by piece, so that neighbouring pieces merge.
  /// Empty if the upstream chooses each address itself. Asked once, before the first map.
  virtual std::span<std::byte> reserve() = 0;
  /// Every mapping is a multiple of this.
  virtual std::size_t granularity() const = 0;
  /// Reserved addresses are mapped in pieces of at most this size, as only whole ones go back.
  virtual std::size_t largest_piece() const { return granularity(); }
  /// An upper bound on what could be mapped now, for where asking for too much is not survivable.
  virtual std::size_t available() const { return std::numeric_limits<std::size_t>::max(); }

  /// Says that all the pieces of a range are about to be mapped, if that is quicker done at once.
  virtual void anticipate(std::byte* /*at*/, std::size_t /*bytes*/) noexcept {}
  /// Backs `bytes` at the reserved address `at`, or anywhere if that is null. Returns the address,
  /// or null when memory has run out.
  virtual std::byte* map(std::byte* at, std::size_t bytes) = 0;
  virtual void unmap(std::byte* at, std::size_t bytes) noexcept = 0;
};

}  // namespace repliq::detail
