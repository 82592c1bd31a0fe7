#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/bits.hpp"
#include "core/element_type.hpp"

// The format of a delta, and every choice that a coder makes, so that hosts and GPUs write the same
// bytes. docs/codec.md explains it.
//
// A delta is a row of independent blocks, in 32-bit words. A block has a header, a unary stream and
// a binary stream. Each number in it is a Code, which has one part in each stream. The numbers are
// first the gaps between the changed elements of each class, and then the step of each changed
// element, in the order of the array. A last one ends the unary stream.
namespace repliq::detail {

inline constexpr std::size_t block_elements = 32768;
inline constexpr unsigned class_count = 4;
/// The elements at the start of a block whose mean exponent is its pivot.
inline constexpr unsigned pivot_sample = 256;

/// The integer that holds an element while it is coded.
template <class Element>
using WordFor = std::conditional_t<sizeof(Element) == 8, std::uint64_t, std::uint32_t>;

/// A number in a Rice code of `order` whose ranges double after the third, so that an outlier costs
/// twice its length at most.
template <class Word>
struct Code {
  /// What it takes of the unary stream: a one and then zeros, or nothing.
  unsigned unary_length;
  /// What it takes of the binary stream, which is less than a Word.
  unsigned width;
  Word bits;

  REPLIQ_HOST_DEVICE static Code of(Word value, unsigned order) {
    const auto is_long = mask_if<Word>(value >> order != 0);
    const Word rest = value - (Word{1} << order & is_long);
    const unsigned length = 1 + bit_length(rest >> order) + (is_long & 1);
    const unsigned width = width_of(length, order);
    return {length, width, rest & ((Word{1} << width) - 1)};
  }
  REPLIQ_HOST_DEVICE static unsigned width_of(unsigned unary_length, unsigned order) {
    const unsigned width = order + (unary_length > 3 ? unary_length - 3 : 0);
    return width < 8 * sizeof(Word) ? width : 8 * sizeof(Word) - 1;
  }
  /// It ignores what `bits` has above its width.
  REPLIQ_HOST_DEVICE Word value(unsigned order) const {
    const Word top = Word{1} << width;
    return (bits & (top - 1)) + (unary_length > 1 ? Word{1} << order : 0) +
           (unary_length > 2 ? top : 0);
  }
};

/// The order of the code for the gaps between `changed` of a class's `members`.
REPLIQ_HOST_DEVICE inline unsigned gap_order(unsigned members, unsigned changed) {
  return members > changed && changed > 0 ? bit_length((members - changed) / (2 * changed)) : 0;
}

/// Sums over a block's changed elements, from which its code gets its parameters.
struct StepTally {
  /// For the steps above the smallest: their number, and the sum of their lengths and exponents.
  std::uint32_t large = 0;
  std::uint32_t magnitude = 0;
  /// One more than the highest exponent among those, or 0.
  std::uint32_t unit_exponent = 0;
};

struct BlockHeader {
  /// In place of both sizes, for a block that holds its new values as they are.
  static constexpr std::uint16_t stored = 0xffff;
  static constexpr std::int8_t no_unit = 127;
  static constexpr std::size_t words = 4;

  /// If both are 0, nothing has changed. Such a block, and a stored one, lack the other fields.
  std::uint16_t unary_words;
  std::uint16_t binary_words;
  std::uint16_t pivot;
  /// Above the pivot: the exponent at which steps are coded with order 0.
  std::int8_t scale;
  /// Above the pivot: the exponent from which every step is 1 or -1.
  std::int8_t unit;
  /// For each class. If all are 0 the block is dense: it has no gaps, and a step for every element.
  std::uint16_t changed[class_count];  // NOLINT(modernize-avoid-c-arrays)

  REPLIQ_HOST_DEVICE bool is_stored() const { return unary_words == stored; }
  REPLIQ_HOST_DEVICE bool is_unchanged() const { return unary_words == 0 && binary_words == 0; }
  REPLIQ_HOST_DEVICE unsigned gaps() const {
    return 0U + changed[0] + changed[1] + changed[2] + changed[3];
  }
  /// `changed[index]`, in a way that lets a GPU keep the header in registers.
  REPLIQ_HOST_DEVICE unsigned gaps_of(unsigned index) const {
    return index < 2 ? (index == 0 ? changed[0] : changed[1])
                     : (index == 2 ? changed[2] : changed[3]);
  }
  REPLIQ_HOST_DEVICE bool is_dense() const { return gaps() == 0; }
  /// The size of the whole block, whose values have `bytes`.
  REPLIQ_HOST_DEVICE std::size_t block_words(std::size_t bytes) const {
    if (is_stored()) return 1 + (bytes + 3) / 4;
    return is_unchanged() ? 1 : words + unary_words + binary_words;
  }

  /// The lowest exponent of each class but the last. Each class changes about as often as the one
  /// before, as its elements are fewer by the same factor as their units are smaller.
  REPLIQ_HOST_DEVICE int class_floor(unsigned index) const {
    return pivot - 3 * static_cast<int>(index);
  }
  REPLIQ_HOST_DEVICE unsigned class_of(int exponent) const {
    return (exponent < class_floor(0) ? 1 : 0) + (exponent < class_floor(1) ? 1 : 0) +
           (exponent < class_floor(2) ? 1 : 0);
  }
  /// From the sum and the number of the sample's exponents that are not 0.
  REPLIQ_HOST_DEVICE void set_pivot(unsigned sum, unsigned count) {
    pivot = count > 0 ? (sum + count / 2) / count : 0;
  }
  /// A step's order is best about as high as its length, and the mean is rounded down from that.
  REPLIQ_HOST_DEVICE void set_orders(const StepTally& tally) {
    const int mean =
        tally.large > 0 ? static_cast<int>((tally.magnitude - tally.large / 4) / tally.large) : 0;
    scale = static_cast<std::int8_t>(clamped(mean - pivot, -128, 127));
    const int above = is_dense() ? no_unit : static_cast<int>(tally.unit_exponent) - pivot;
    unit = static_cast<std::int8_t>(clamped(above, -128, no_unit));
  }
  /// Makes it a stored block if streams of those lengths would save nothing.
  REPLIQ_HOST_DEVICE void set_sizes(std::size_t unary_bits, std::size_t binary_bits,
                                    std::size_t bytes) {
    const std::size_t unary = (unary_bits + 31) / 32;
    const std::size_t binary = (binary_bits + 31) / 32;
    const bool saves = 4 * (words + unary + binary) < bytes;
    unary_words = saves ? unary : stored;
    binary_words = saves ? binary : stored;
  }
};
static_assert(sizeof(BlockHeader) == 4 * BlockHeader::words);

/// Whether a block with so many changes is better off without gaps.
REPLIQ_HOST_DEVICE inline bool counts_as_dense(std::size_t changed, std::size_t elements) {
  return 8 * changed >= 7 * elements;
}

/// Turns a pair of bit patterns into a step and back, and a step into its code.
template <class Word>
class StepRule {
 public:
  REPLIQ_HOST_DEVICE StepRule(ElementType type, const BlockHeader& header)
      : sign_bit_(type.bits() - 1),
        mantissa_bits_(type.mantissa_bits()),
        magnitude_((Word{1} << sign_bit_) - 1),
        flipped_(type.exponent_bits > 0 ? magnitude_ : 0),
        least_step_(header.is_dense() ? 0 : 1),
        scale_(header.pivot + header.scale),
        unit_(header.unit == BlockHeader::no_unit ? 1 << 16 : header.pivot + header.unit) {}

  REPLIQ_HOST_DEVICE int exponent(Word value) const {
    return static_cast<int>((value & magnitude_) >> mantissa_bits_);
  }
  /// The signed difference as 0, 1, 2, 3 for 0, -1, 1, -2, and one less where it cannot be 0.
  REPLIQ_HOST_DEVICE Word step(Word old, Word now) const {
    const Word difference = ordered(now) - ordered(old);
    const Word negative = Word{0} - (difference >> sign_bit_ & 1);
    return (((difference << 1) ^ negative) & all_bits()) - least_step_;
  }
  REPLIQ_HOST_DEVICE Word apply(Word old, Word step) const {
    const Word folded = step + least_step_;
    return ordered((ordered(old) + ((folded >> 1) ^ (Word{0} - (folded & 1)))) & all_bits());
  }

  REPLIQ_HOST_DEVICE void count(StepTally& tally, Word old, Word now) const {
    const Word value = step(old, now);
    const auto large = mask_if<unsigned>(value > 1);
    const unsigned above = (exponent(old) + 1) & large;
    tally.large += large & 1;
    tally.magnitude += (bit_length(value) + exponent(old)) & large;
    tally.unit_exponent = above > tally.unit_exponent ? above : tally.unit_exponent;
  }

  /// Otherwise the step is its sign alone, in one bit of the binary stream.
  REPLIQ_HOST_DEVICE bool has_unary(Word old) const { return exponent(old) < unit_; }
  /// An optimizer moves all weights about as far, which is twice the units for each exponent less.
  REPLIQ_HOST_DEVICE unsigned order(Word old) const {
    const int order =
        clamped(scale_ - exponent(old), static_cast<int>(least_step_), static_cast<int>(sign_bit_));
    return 1 + ((order - 1) & mask_if<unsigned>(has_unary(old)));
  }
  REPLIQ_HOST_DEVICE Code<Word> code(Word old, Word now) const {
    Code<Word> code = Code<Word>::of(step(old, now), order(old));
    code.unary_length &= mask_if<unsigned>(has_unary(old));
    return code;
  }

 private:
  REPLIQ_HOST_DEVICE Word all_bits() const { return 2 * magnitude_ + 1; }
  /// Between sign and magnitude and two's complement, either way. -0 becomes -1.
  REPLIQ_HOST_DEVICE Word ordered(Word value) const {
    return value ^ (flipped_ & (Word{0} - (value >> sign_bit_)));
  }

  unsigned sign_bit_;
  unsigned mantissa_bits_;
  Word magnitude_;
  Word flipped_;
  Word least_step_;
  int scale_;
  int unit_;
};

/// Two versions of some elements, both aligned to 256 bytes. A decoder writes `values`.
struct StepJob {
  ElementType type;
  std::size_t bytes;
  std::byte* values;
  const std::byte* base;

  REPLIQ_HOST_DEVICE std::size_t block_bytes() const { return block_elements * type.bytes; }
  REPLIQ_HOST_DEVICE std::size_t blocks() const {
    return (bytes + block_bytes() - 1) / block_bytes();
  }
  REPLIQ_HOST_DEVICE StepJob block(std::size_t index) const {
    const std::size_t start = index * block_bytes();
    return {type, bytes - start < block_bytes() ? bytes - start : block_bytes(), values + start,
            base + start};
  }
  REPLIQ_HOST_DEVICE unsigned elements() const { return static_cast<unsigned>(bytes / type.bytes); }
};

/// The size of some values' code, and their digest.
struct CodingResult {
  /// 0 if it did not fit.
  std::size_t bytes;
  std::uint64_t digest;
};

/// Calls `visit` with the offset in bytes and the header of each of a job's blocks. It stops, and
/// says so, unless the delta is exactly as long as they say.
template <class Visit>
bool for_each_block(const StepJob& job, const std::byte* delta, std::size_t delta_bytes,
                    Visit visit) {
  std::size_t at = 0;
  for (std::size_t index = 0; index < job.blocks(); ++index) {
    const std::size_t left = delta_bytes - at;
    const std::size_t values_bytes = job.block(index).bytes;
    BlockHeader header{};
    if (left < 4) return false;
    std::memcpy(&header, delta + at, left < sizeof header ? left : sizeof header);
    const std::size_t bytes = 4 * header.block_words(values_bytes);
    if (bytes > left || bytes > values_bytes + 7) return false;
    visit(index, at, header);
    at += bytes;
  }
  return at == delta_bytes;
}

}  // namespace repliq::detail
