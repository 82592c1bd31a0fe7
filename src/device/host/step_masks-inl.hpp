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

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "core/step_format.hpp"
#include "core/units.hpp"
#include "device/host/digest-inl.hpp"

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

/// For each class in turn, a word for every 64 elements of a block.
template <class Word>
using ByClass = std::array<Word, class_count * mask_words>;

/// A member's rank is the number of members of its class before it.
struct Masks {
  /// Counts a class's members, for the two methods below.
  unsigned count_members(unsigned index) {
    unsigned sum = 0;
    const std::size_t first = index * mask_words;
#pragma GCC unroll 8
    for (std::size_t word = first; word < first + mask_words; ++word) {
      before[word] = static_cast<std::int16_t>(sum);
      sum += std::popcount(members[word]);
    }
    return sum;
  }
  /// `place` is the element's position, plus block_elements times its class.
  unsigned rank_of(unsigned place) const {
    return before[place / 64] + std::popcount(members[place / 64] << 1 << (63 - place % 64));
  }
  /// Marks the members with those ranks as changed. The ranks ascend, and are all in the class.
  void mark(unsigned index, std::span<const std::uint16_t> ranks) {
    constexpr std::size_t group = 32;
    const hn::CappedTag<std::int16_t, group> lanes;
    const std::size_t end = index * mask_words + words;
    const std::uint16_t* rank = ranks.data();
    for (std::size_t first = index * mask_words; first < end; first += group) {
      const unsigned limit = first + group < end ? before[first + group] : block_elements;
      for (; rank != ranks.data() + ranks.size() && *rank < limit; ++rank) {
        const auto wanted = hn::Set(lanes, static_cast<std::int16_t>(*rank));
        std::size_t word = first + group - 1;
        for (std::size_t at = 0; at < group; at += hn::Lanes(lanes))
          word -= hn::CountTrue(lanes, hn::Gt(hn::LoadU(lanes, &before[first + at]), wanted));
        changed[word % mask_words] |= nth_one(members[word], *rank - before[word]);
      }
    }
  }

  alignas(64) Mask changed;
  alignas(64) ByClass<std::uint64_t> members;
  alignas(64) ByClass<std::int16_t> before;
  /// How many words of each mask stand for elements.
  std::size_t words;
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
  std::fill_n(masks.members.begin(), mask_words, ~0ULL);
  for (unsigned index = 0; index < class_count; ++index) {
    std::uint64_t* mask = &masks.members[index * mask_words];
    for (std::size_t word = 0; index + 1 < class_count && word < mask_words; ++word)
      mask[word] &= ~mask[mask_words + word];
    mask[words - 1] &= ~0ULL >> (64 * words - elements);
    std::fill(mask + words, mask + mask_words, 0);
  }
}

/// What a pass over a block's base does besides, while it waits for memory.
struct Sideline {
  /// An encoder's new values, which it compares. A decoder's scratch, which it copies the base to.
  std::byte* other;
  /// Where the bytes that `other` has at first lie in their chunk, for their digest.
  std::size_t offset;
  /// For a decoder, where those are to go, or null.
  std::byte* target;
};

/// Sorts the base's elements into their classes, and finds those that have changed if it `encodes`.
/// Returns the sideline's digest, which is right only if the block is whole.
template <class Element, bool encodes>
std::uint64_t scan_block(const StepJob& block, const BlockHeader& header, const Sideline sideline,
                         Masks& masks) {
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

  // The elements after the last whole word of the masks are read from copies.
  const std::size_t elements = block.elements();
  const std::size_t tail = elements / 64 * 64;
  const auto* const all_old = reinterpret_cast<const Signed*>(block.base);
  auto* const all_other = reinterpret_cast<Signed*>(sideline.other);
  std::array<Signed, 64> last_old{};
  std::array<Signed, 64> last_now{};
  std::copy(all_old + tail, all_old + elements, last_old.begin());
  if (encodes) std::copy(all_other + tail, all_other + elements, last_now.begin());

  const std::uint64_t digest = digest_vectors(lanes, sideline.offset / 8, [&](auto add) HWY_ATTR {
    for (std::size_t word = 0; 64 * word < elements; ++word) {
      const bool is_tail = 64 * word == tail;
      const Signed* olds = is_tail ? last_old.data() : all_old + 64 * word;
      Signed* others = is_tail && encodes ? last_now.data() : all_other + 64 * word;
      for (std::size_t line = 0; line < 64 * sizeof(Element); line += 64) {
        // The processor's own prefetching stops at the end of each page.
        constexpr std::size_t lead_bytes = 4096;
        __builtin_prefetch(reinterpret_cast<const char*>(olds) + line + lead_bytes);
        if (encodes) __builtin_prefetch(reinterpret_cast<const char*>(others) + line + lead_bytes);
      }
      for (std::size_t at = 0; at < 64; at += hn::Lanes(lanes)) {
        const auto old = hn::LoadU(lanes, olds + at);
        const auto other = hn::LoadU(lanes, others + at);
        add(other);
        if constexpr (encodes) {
          store_bits(lanes, hn::Ne(old, other), at, masks.changed[word]);
        } else {
          if (sideline.target != nullptr)
            hn::Stream(other, lanes, reinterpret_cast<Signed*>(sideline.target) + 64 * word + at);
          hn::StoreU(old, lanes, others + at);
        }
        const auto magnitude = hn::And(old, no_sign);
        store_bits(lanes, hn::Lt(magnitude, first), at, masks.members[mask_words + word]);
        store_bits(lanes, hn::Lt(magnitude, second), at, masks.members[2 * mask_words + word]);
        store_bits(lanes, hn::Lt(magnitude, third), at, masks.members[3 * mask_words + word]);
      }
    }
  });
  if (!encodes) masks.changed.fill(0);
  separate_classes(masks, elements);
  return digest;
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

using Positions [[gnu::vector_size(16)]] = std::uint16_t;

/// Writes eight entries, of which those for the byte's ones count. Returns the end of those.
inline std::uint16_t* append_ones(unsigned byte, Positions first, std::uint16_t* positions) {
  const Positions found = std::bit_cast<Positions>(ones_of_byte[byte]) + first;
  std::memcpy(positions, &found, sizeof found);
  return positions + std::popcount(byte);
}

/// Lists the positions of the ones, modulo 65536. It may write 8 entries past them.
inline void list_ones(const std::uint64_t* bits, std::size_t words, std::uint16_t* positions) {
  Positions first{};
  for (const std::uint64_t word : std::span(bits, words)) {
    for (unsigned shift = 0; shift < 64; shift += 8, first += 8)
      positions = append_ones(word >> shift & 0xff, first, positions);
  }
}

/// The same for the `count` elements that have changed.
inline void list_changed(const Masks& masks, std::size_t count, std::uint16_t* positions) {
  if (count > 4 * masks.words) return list_ones(masks.changed.data(), masks.words, positions);
  // Few bytes of the mask have any, so those are listed first.
  const hn::CappedTag<std::uint8_t, 64> lanes;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(masks.changed.data());
  std::array<std::uint64_t, mask_words / 8> has_any{};
  for (std::size_t at = 0; at < 8 * mask_words; at += hn::Lanes(lanes))
    store_bits(lanes, hn::Ne(hn::LoadU(lanes, bytes + at), hn::Zero(lanes)), at % 64,
               has_any[at / 64]);
  std::array<std::uint16_t, 8 * mask_words + 8> found;  // NOLINT(*-member-init)
  list_ones(has_any.data(), has_any.size(), found.data());
  const std::uint16_t* const end = positions + count;
  for (const std::uint16_t* byte = found.data(); positions < end; ++byte)
    positions =
        append_ones(bytes[*byte], Positions{} + static_cast<std::uint16_t>(8 * *byte), positions);
}

}  // namespace repliq::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
