#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <repliq/repliq.hpp>

namespace repliq::test {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

using Bytes = std::vector<std::uint8_t>;
using Floats = std::vector<float>;

inline constexpr std::int64_t kibibyte = 1024;
inline constexpr std::int64_t mebibyte = 1024 * kibibyte;

/// Bytes that differ with the seed and have no period, so that a misplaced part shows.
inline Bytes pattern(std::size_t size, std::uint64_t seed) {
  Bytes bytes(size);
  std::uint64_t state = seed * 0x9e3779b97f4a7c15 + 1;
  for (std::size_t at = 0; at < size; at += 8) {
    state = state * 6364136223846793005 + 1442695040888963407;
    const std::uint64_t word = state ^ (state >> 31);
    std::memcpy(&bytes[at], &word, std::min<std::size_t>(8, size - at));
  }
  return bytes;
}

inline std::uint64_t both_ways(const TransportCounters& transport) {
  return transport.bytes_sent + transport.bytes_received;
}

/// Runs `action`, which must throw an E, and returns that.
template <class E = Error>
E thrown_by(const std::function<void()>& action) {
  try {
    action();
  } catch (const E& error) {
    return error;
  }
  throw std::logic_error("the expected error was not thrown");
}

template <class E = Error>
std::string message_of(const std::function<void()>& action) {
  return thrown_by<E>(action).what();
}

}  // namespace repliq::test
