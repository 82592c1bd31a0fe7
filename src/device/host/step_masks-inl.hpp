// Bit masks over the elements of a block, for steps.cpp. Highway compiles this file once for each
// instruction set, and so its guard is a toggle.
#if defined(REPLIQ_STEP_MASKS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef REPLIQ_STEP_MASKS_INL
#undef REPLIQ_STEP_MASKS_INL
#else
#define REPLIQ_STEP_MASKS_INL
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <utility>

#include <hwy/highway.h>

#include "core/step_format.hpp"
#include "core/units.hpp"

HWY_BEFORE_NAMESPACE();
namespace repliq::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr std::size_t mask_words = block_elements / 64;
/// A bit for each element of a block.
using Mask = std::array<std::uint64_t, mask_words>;

/// Of `bits`, the one that has `rank` others below it.
inline std::uint64_t nth_one(std::uint64_t bits, unsigned rank) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2
  return _pdep_u64(std::uint64_t{1} << rank, bits);
#else
  unsigned position = 0;
  for (unsigned half = 32; half > 0; half /= 2) {
    const unsigned below = std::popcount(bits >> position & ((std::uint64_t{1} << half) - 1));
    position += rank >= below ? half : 0;
    rank -= rank >= below ? below : 0;
  }
  return std::uint64_t{1} << position;
#endif
}

/// The elements of one class. Their ranks count them from 0.
struct Members {
  static constexpr std::size_t group_words = 16;

  /// Once `mask` is written.
  void index(std::size_t words) {
    unsigned sum = 0;
    for (std::size_t word = 0; word < words; sum += std::popcount(mask[word++]))
      before_word[word] = static_cast<std::int16_t>(sum);
    count = sum;
    std::fill(before_word.begin() + words, before_word.end(), INT16_MAX);
    for (std::size_t group = 0; group < before_group.size(); ++group)
      before_group[group] = before_word[group * group_words];
  }
  unsigned rank_of(unsigned position) const {
    const std::uint64_t below = (std::uint64_t{1} << position % 64) - 1;
    return before_word[position / 64] + std::popcount(mask[position / 64] & below);
  }
  /// Sets the bit of the member that has `rank`, which must be below `count`.
  void mark(unsigned rank, Mask& marks) const {
    const std::size_t group = last_not_above<mask_words / group_words>(before_group.data(), rank);
    const std::size_t word =
        group * group_words + last_not_above<group_words>(&before_word[group * group_words], rank);
    marks[word] |= nth_one(mask[word], rank - before_word[word]);
  }

  template <std::size_t size>
  static std::size_t last_not_above(const std::int16_t* ascending, unsigned rank) {
    const hn::CappedTag<std::int16_t, size> lanes;
    const auto limit = hn::Set(lanes, static_cast<std::int16_t>(rank));
    std::size_t last = size - 1;
    for (std::size_t at = 0; at < size; at += hn::Lanes(lanes))
      last -= hn::CountTrue(lanes, hn::Gt(hn::LoadU(lanes, ascending + at), limit));
    return last;
  }

  alignas(64) Mask mask;
  std::array<std::int16_t, mask_words> before_word;
  std::array<std::int16_t, mask_words / group_words> before_group;
  unsigned count;
};

struct Masks {
  std::size_t words;
  Mask changed;
  std::array<Members, class_count> classes;
};

/// Writes the bits of a word from `first` on. Whole bytes go straight to memory, which also avoids
/// a bug of GCC 12's: it does not extend a short AVX-512 mask with zeros when it spills it.
template <class Lanes>
void store_bits(Lanes lanes, hn::Mask<Lanes> mask, std::size_t first, std::uint64_t& word) {
  if (hn::Lanes(lanes) >= 8) {
    hn::StoreMaskBits(lanes, mask, reinterpret_cast<std::uint8_t*>(&word) + first / 8);
    return;
  }
  std::array<std::uint8_t, 8> bits{};
  hn::StoreMaskBits(lanes, mask, bits.data());
  word = (first > 0 ? word : 0) | std::uint64_t{bits[0]} << first;
}

/// Before this, the mask of each class but the first has the elements of those after it too.
inline void separate_classes(Masks& masks, std::size_t elements) {
  const std::size_t words = masks.words = ceil_div(elements, 64);
  masks.classes[0].mask.fill(~0ULL);
  for (unsigned index = 0; index < class_count; ++index) {
    Mask& mask = masks.classes[index].mask;
    for (std::size_t word = 0; index + 1 < class_count && word < words; ++word)
      mask[word] &= ~masks.classes[index + 1].mask[word];
    mask[words - 1] &= ~0ULL >> (64 * words - elements);
  }
}

/// Sorts the base's elements into their classes. It finds those that differ in `other`, if
/// `compares`, and otherwise copies the base there.
template <class Element, bool compares>
void scan_block(const StepJob& block, const BlockHeader& header, std::byte* other, Masks& masks) {
  using Signed = std::make_signed_t<Element>;
  const hn::CappedTag<Signed, 64> lanes;
  const auto floor_of = [&](unsigned index) {
    const int exponent = clamped(header.class_floor(index), 0, (1 << block.type.exponent_bits) - 1);
    return static_cast<Signed>(static_cast<std::uint64_t>(exponent) << block.type.mantissa_bits());
  };
  const auto first = hn::Set(lanes, floor_of(0));
  const auto second = hn::Set(lanes, floor_of(1));
  const auto third = hn::Set(lanes, floor_of(2));
  const auto no_sign = hn::Set(lanes, std::numeric_limits<Signed>::max());

  const std::size_t elements = block.elements();
  std::array<Signed, 64> last_old{};
  std::array<Signed, 64> last_other{};
  const std::size_t tail_start = elements / 64 * 64 * sizeof(Element);
  std::memcpy(last_old.data(), block.base + tail_start, block.bytes - tail_start);
  std::memcpy(compares ? static_cast<void*>(last_other.data()) : other + tail_start,
              (compares ? other : block.base) + tail_start, block.bytes - tail_start);

  const auto* all_old = reinterpret_cast<const Signed*>(block.base);
  for (std::size_t word = 0; 64 * word < elements; ++word) {
    const bool is_whole = 64 * word + 64 <= elements;
    const Signed* olds = is_whole ? all_old + 64 * word : last_old.data();
    Signed* others = is_whole ? reinterpret_cast<Signed*>(other) + 64 * word : last_other.data();
    for (std::size_t line = 0; line < 64 * sizeof(Element); line += 64) {
      // The processor's own prefetching stops at the end of each page.
      constexpr std::size_t lead_bytes = 2048;
      __builtin_prefetch(reinterpret_cast<const char*>(olds) + line + lead_bytes);
      if (compares) __builtin_prefetch(reinterpret_cast<const char*>(others) + line + lead_bytes);
    }
    for (std::size_t at = 0; at < 64; at += hn::Lanes(lanes)) {
      const auto old = hn::LoadU(lanes, olds + at);
      if constexpr (compares) {
        store_bits(lanes, hn::Ne(old, hn::LoadU(lanes, others + at)), at, masks.changed[word]);
      } else {
        hn::StoreU(old, lanes, others + at);
      }
      const auto magnitude = hn::And(old, no_sign);
      store_bits(lanes, hn::Lt(magnitude, first), at, masks.classes[1].mask[word]);
      store_bits(lanes, hn::Lt(magnitude, second), at, masks.classes[2].mask[word]);
      store_bits(lanes, hn::Lt(magnitude, third), at, masks.classes[3].mask[word]);
    }
  }
  if (!compares) masks.changed.fill(0);
  separate_classes(masks, elements);
}

inline unsigned count_ones(const std::uint64_t* bits, std::size_t words) {
  unsigned count = 0;
  for (std::size_t word = 0; word < words; ++word) count += std::popcount(bits[word]);
  return count;
}

/// For each byte, where its ones are.
inline constexpr auto ones_of_byte = [] {
  std::array<std::array<std::uint16_t, 8>, 256> table{};
  for (unsigned byte = 0; byte < table.size(); ++byte) {
    for (unsigned rest = byte, at = 0; rest != 0; rest &= rest - 1)
      table[byte][at++] = std::countr_zero(rest);
  }
  return table;
}();

/// Lists the positions of the ones, modulo 65536. It may write 8 entries past them.
inline void list_ones(const std::uint64_t* bits, std::size_t words, std::uint16_t* positions) {
  using Eight [[gnu::vector_size(16)]] = std::uint16_t;
  Eight first{};
  for (const std::uint64_t word : std::span(bits, words)) {
    for (unsigned shift = 0; shift < 64; shift += 8, first += 8) {
      const unsigned byte = word >> shift & 0xff;
      const Eight found = std::bit_cast<Eight>(ones_of_byte[byte]) + first;
      std::memcpy(std::exchange(positions, positions + std::popcount(byte)), &found, sizeof found);
    }
  }
}

/// The same for the `count` elements that have changed.
inline void list_changed(const Masks& masks, std::size_t count, std::uint16_t* positions) {
  if (count > 3 * masks.words) return list_ones(masks.changed.data(), masks.words, positions);
  // Neither loop branches on the data, which no predictor could follow.
  std::array<std::uint64_t, mask_words + 1> words;   // NOLINT(*-member-init)
  std::array<std::uint16_t, mask_words + 1> firsts;  // NOLINT(*-member-init)
  std::size_t kept = 0;
  for (std::size_t word = 0; word < masks.words; ++word) {
    firsts[kept] = 64 * word;
    words[kept] = masks.changed[word];
    kept += masks.changed[word] != 0 ? 1 : 0;
  }
  words[kept] = 0;
  for (std::uint64_t at = 0, word = 0, rest = words[0]; at < count; ++at) {
    positions[at] = firsts[word] + __builtin_ctzll(rest);
    const std::uint64_t is_spent = (rest &= rest - 1) == 0 ? 1 : 0;
    rest |= words[word + 1] & -is_spent;
    word += is_spent;
  }
}

}  // namespace repliq::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
