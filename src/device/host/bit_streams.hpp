#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

// Streams of bits, from the lowest bit of each byte. Their memory has 16 bytes to spare at its end.
namespace repliq::detail {

class BitWriter {
 public:
  explicit BitWriter(void* start) : start_(static_cast<std::byte*>(start)), next_(start_) {}

  /// `bits` has none set above its `width`, which is at most 56.
  void put(std::uint64_t bits, unsigned width) {
    pending_ |= bits << used_;
    used_ += width;
    std::memcpy(next_, &pending_, sizeof pending_);
    next_ += used_ / 8;
    pending_ >>= used_ & 56;
    used_ %= 8;
  }
  /// The same for a width of up to 112.
  void put_long(std::uint64_t bits, unsigned width) {
    const unsigned low = width / 2;
    put(bits & ((std::uint64_t{1} << low) - 1), low);
    put(bits >> low, width - low);
  }
  /// Fills up the last word with zeros, and returns the number of bits before those.
  std::size_t finish() {
    put(0, 0);
    return 8 * static_cast<std::size_t>(next_ - start_) + used_;
  }

 private:
  std::byte* start_;
  std::byte* next_;
  std::uint64_t pending_ = 0;
  unsigned used_ = 0;
};

/// The bits from `position` on, as many as a Word has.
template <class Word>
Word bits_at(const void* stream, std::size_t position) {
  const std::byte* start = static_cast<const std::byte*>(stream) + position / 8;
  std::uint64_t bits = 0;
  std::memcpy(&bits, start, sizeof bits);
  bits >>= position % 8;
  if (sizeof(Word) == 8) bits |= static_cast<std::uint64_t>(start[8]) << 1 << (63 - position % 8);
  return static_cast<Word>(bits);
}

}  // namespace repliq::detail
