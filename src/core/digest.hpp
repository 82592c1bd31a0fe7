#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.hpp"

// The digest of a run of bytes is the sum of one term per little-endian 64-bit word, the last word
// padded with zeros. A sum can be split over lanes, threads and GPU blocks in any way.
namespace repliq::detail {

inline constexpr std::uint64_t digest_key_step = 0x9e3779b97f4a7c15;
// Even, so that adding low half x factor multiplies the low half by an odd number: a bijection.
inline constexpr std::uint32_t digest_factor_a = 0x85ebca6a;
inline constexpr std::uint32_t digest_factor_b = 0xc2b2ae34;
inline constexpr std::uint32_t digest_factor_c = 0x27d4eb2e;

/// A bijection of `word` at each position, so a change to one word always changes the digest. It
/// multiplies 32-bit halves only, which every vector unit does quickly. A change may miss the low
/// half in one round, and it takes two more before changes to different words no longer cancel.
REPLIQ_HOST_DEVICE constexpr std::uint64_t digest_term(std::uint64_t word, std::uint64_t position) {
  std::uint64_t x = word + (position + 1) * digest_key_step;
  x ^= x >> 31;
  x += (x & 0xffffffff) * digest_factor_a;
  x ^= x >> 32;
  x += (x & 0xffffffff) * digest_factor_b;
  x ^= x >> 29;
  x += (x & 0xffffffff) * digest_factor_c;
  return x ^ (x >> 32);
}

/// The last word of a run, from its remaining `bytes`.
REPLIQ_HOST_DEVICE inline std::uint64_t padded_word(const std::byte* data, std::size_t bytes) {
  std::uint64_t word = 0;
  for (std::size_t i = 0; i < bytes; ++i) word |= static_cast<std::uint64_t>(data[i]) << (8 * i);
  return word;
}

}  // namespace repliq::detail
