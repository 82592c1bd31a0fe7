#pragma once

#include <cstddef>
#include <cstdint>

#include "core/digest.hpp"
#include "core/step_format.hpp"

namespace repliq::detail {

/// Eight elements, which a GPU thread moves by vector loads and stores. They stay packed in Words,
/// so that one instruction compares several. A comparison gives one bit for each element.
template <class Element>
class alignas(sizeof(Element) == 1 ? 8 : 16) Eight {
 public:
  /// Those of a block from `first` on, with zeros for any past its end.
  REPLIQ_HOST_DEVICE static Eight load(const std::byte* values, unsigned first, unsigned elements) {
    if (first + 8 <= elements) return reinterpret_cast<const Eight*>(values)[first / 8];
    Eight eight{};
    for (unsigned i = 0; i < 8; ++i) {
      const Word value =
          first + i < elements ? reinterpret_cast<const Element*>(values)[first + i] : 0;
      eight.words_[i / lanes] |= value << i % lanes * width;
    }
    return eight;
  }
  REPLIQ_HOST_DEVICE void store(std::byte* values, unsigned first, unsigned elements) const {
    if (first + 8 <= elements) {
      reinterpret_cast<Eight*>(values)[first / 8] = *this;
      return;
    }
    for (unsigned i = 0; i < 8; ++i) {
      if (first + i < elements)
        reinterpret_cast<Element*>(values)[first + i] = words_[i / lanes] >> i % lanes * width;
    }
  }

  REPLIQ_HOST_DEVICE unsigned differences_from(const Eight& other) const {
    return sign_bits_of([&](unsigned at) {
      const Word differing = words_[at] ^ other.words_[at];
      return ((differing & ~signs) + ~signs) | differing;
    });
  }
  REPLIQ_HOST_DEVICE unsigned exponents_below(int limit, ElementType type) const {
    const auto exponent = static_cast<Word>(clamped(limit, 0, 1 << type.exponent_bits));
    const Word least = ones * (exponent << type.mantissa_bits());
    return sign_bits_of([&](unsigned at) { return ~((words_[at] | signs) - least); });
  }

  /// Their part of a digest, where their block starts at `first_word` of the digest's run.
  REPLIQ_HOST_DEVICE std::uint64_t digest(std::uint64_t first_word, unsigned first,
                                          unsigned elements) const {
    std::uint64_t sum = 0;
    for (unsigned at = 0; at < sizeof(Element); ++at) {
      std::uint64_t word = words_[at * 8 / sizeof(Word)];
      if constexpr (sizeof(Word) < 8) word |= std::uint64_t{words_[2 * at + 1]} << 32;
      const std::uint64_t term = digest_term(word, first_word + first / 8 * sizeof(Element) + at);
      sum += first + at * (8 / static_cast<unsigned>(sizeof(Element))) < elements ? term : 0;
    }
    return sum;
  }

 private:
  using Word = WordFor<Element>;

  static constexpr unsigned width = 8 * sizeof(Element);
  static constexpr unsigned lanes = 8 * sizeof(Word) / width;
  /// The lowest and the highest bit of each lane.
  static constexpr Word ones = ~Word{0} / static_cast<Element>(~Element{0});
  static constexpr Word signs = ones << (width - 1);
  /// A product with it has the sign bits of all lanes side by side, at the top.
  static constexpr Word gather = lanes == 4 ? 0x204081 : lanes == 2 ? 0x8001 : 1;

  template <class WordAt>
  REPLIQ_HOST_DEVICE static unsigned sign_bits_of(WordAt word_at) {
    unsigned bits = 0;
    for (unsigned at = 0; at < 8 / lanes; ++at)
      bits |= (word_at(at) & signs) * gather >> (8 * sizeof(Word) - lanes) << at * lanes;
    return bits;
  }

  // Device code cannot index a std::array.
  Word words_[8 / lanes];  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace repliq::detail
