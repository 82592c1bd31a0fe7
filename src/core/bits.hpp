#pragma once

#include <cstdint>
#include <cstring>

#include "core/host_device.hpp"

// Arithmetic on bits, in forms that GPUs run and that compilers vectorize for hosts.
namespace repliq::detail {

/// All ones or all zeros. A choice that is made with it does not keep a loop from vectorizing.
template <class Word>
REPLIQ_HOST_DEVICE Word mask_if(bool condition) {
  return Word{0} - static_cast<Word>(condition);
}

REPLIQ_HOST_DEVICE inline int clamped(int value, int least, int most) {
  const int raised = value < least ? least : value;
  return raised > most ? most : raised;
}

REPLIQ_HOST_DEVICE inline unsigned bit_length(std::uint32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(value);
#else
  // Few vector units count leading zeros, but all convert to float. With no two neighbouring bits
  // set, that cannot round up to the next power of two.
  const auto half = static_cast<float>(static_cast<std::int32_t>((value & ~(value >> 1)) >> 1));
  std::uint32_t bits = 0;
  std::memcpy(&bits, &half, sizeof bits);
  return (((bits >> 23) - 125) & mask_if<unsigned>(value > 1)) + static_cast<unsigned>(value == 1);
#endif
}
REPLIQ_HOST_DEVICE inline unsigned bit_length(std::uint64_t value) {
  const auto high = static_cast<std::uint32_t>(value >> 32);
  return high != 0 ? 32 + bit_length(high) : bit_length(static_cast<std::uint32_t>(value));
}

}  // namespace repliq::detail
