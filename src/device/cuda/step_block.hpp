#pragma once

#include <cstddef>
#include <cstdint>

#include "core/step_format.hpp"
#include "device/cuda/kernel_bodies.hpp"

// What the kernels that code and decode steps have in common. One block of threads, a Team, takes
// one block of the format. A Team has two methods, each with a barrier before it and after it:
//
//   each(f)           calls f(thread) on every thread.
//   scan(before, f)   sets before[thread] to the sum of f over the threads below, and returns the
//                     sum over all.
//
// Code outside them is the same on every thread, and only reads memory. So the simulator can run
// the whole of a kernel, with a Team that loops over the threads.
namespace repliq::detail {

// Device code cannot index a std::array.
// NOLINTBEGIN(modernize-avoid-c-arrays)

inline constexpr unsigned gpu_mask_words = block_elements / 32;
/// Once the masks are built, each thread looks after this many words of them.
inline constexpr unsigned words_per_thread = gpu_mask_words / threads_per_block;
static_assert(pivot_sample == threads_per_block);

using ThreadSums = std::uint64_t[threads_per_block];

REPLIQ_HOST_DEVICE inline unsigned count_bits(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}
REPLIQ_HOST_DEVICE inline unsigned lowest_bit(std::uint32_t word) {
  return count_bits(~word & (word - 1));
}
/// For a word that other threads write too.
REPLIQ_HOST_DEVICE inline void set_bits(std::uint32_t* word, std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  atomicOr(word, bits);
#else
  *word |= bits;
#endif
}

/// One or more vector loads or stores.
template <class Element>
struct alignas(sizeof(Element) == 1 ? 8 : 16) Eight {
  Element at[8];

  /// Those of a block from `first` on, with zeros for any past its end.
  REPLIQ_HOST_DEVICE static Eight load(const std::byte* values, unsigned first, unsigned elements) {
    if (first + 8 <= elements) return reinterpret_cast<const Eight*>(values)[first / 8];
    Eight eight{};
    for (unsigned i = 0; i < 8; ++i) {
      if (first + i < elements) eight.at[i] = reinterpret_cast<const Element*>(values)[first + i];
    }
    return eight;
  }
  REPLIQ_HOST_DEVICE void store(std::byte* values, unsigned first, unsigned elements) const {
    if (first + 8 <= elements) {
      reinterpret_cast<Eight*>(values)[first / 8] = *this;
      return;
    }
    for (unsigned i = 0; i < 8; ++i) {
      if (first + i < elements) reinterpret_cast<Element*>(values)[first + i] = at[i];
    }
  }
};

/// In shared memory: bits for each element of a block.
struct BlockMasks {
  std::uint32_t changed[gpu_mask_words];
  /// The two bits of its class.
  std::uint32_t low[gpu_mask_words];
  std::uint32_t high[gpu_mask_words];

  /// Writes all bits of the eight elements from `first` on.
  template <class Element, class Word>
  REPLIQ_HOST_DEVICE void describe(unsigned first, const Eight<Element>& old, unsigned changes,
                                   const StepRule<Word>& rule, const BlockHeader& header) {
    unsigned lows = 0;
    unsigned highs = 0;
    for (unsigned i = 0; i < 8; ++i) {
      const unsigned index = header.class_of(rule.exponent(old.at[i]));
      lows |= (index & 1) << i;
      highs |= index >> 1 << i;
    }
    reinterpret_cast<std::uint8_t*>(changed)[first / 8] = changes;
    reinterpret_cast<std::uint8_t*>(low)[first / 8] = lows;
    reinterpret_cast<std::uint8_t*>(high)[first / 8] = highs;
  }

  /// The bits of a word that stand for elements.
  REPLIQ_HOST_DEVICE static std::uint32_t present(unsigned word, unsigned elements) {
    if (32 * word >= elements) return 0;
    return elements - 32 * word >= 32 ? ~0U : (1U << (elements - 32 * word)) - 1;
  }
  REPLIQ_HOST_DEVICE std::uint32_t members(unsigned index, unsigned word, unsigned elements) const {
    return ((index & 1) != 0 ? low[word] : ~low[word]) &
           ((index & 2) != 0 ? high[word] : ~high[word]) & present(word, elements);
  }
  /// How many of a thread's elements are in each class, or have changed there, in 16 bits each.
  REPLIQ_HOST_DEVICE std::uint64_t count(unsigned thread, unsigned elements,
                                         bool only_changed) const {
    std::uint64_t counts = 0;
    for (unsigned word = thread * words_per_thread; word < (thread + 1) * words_per_thread;
         ++word) {
      for (unsigned index = 0; index < class_count; ++index) {
        const std::uint32_t bits = members(index, word, elements);
        counts += std::uint64_t{count_bits(only_changed ? bits & changed[word] : bits)}
                  << 16 * index;
      }
    }
    return counts;
  }
  REPLIQ_HOST_DEVICE static unsigned of_class(std::uint64_t counts, unsigned index) {
    return counts >> 16 * index & 0xffff;
  }

  /// Calls `visit` with the position of each of a thread's elements that has a step.
  template <class Visit>
  REPLIQ_HOST_DEVICE void for_each_step(unsigned thread, unsigned elements, bool is_dense,
                                        Visit visit) const {
    for (unsigned word = thread * words_per_thread; word < (thread + 1) * words_per_thread;
         ++word) {
      for (std::uint32_t bits = is_dense ? present(word, elements) : changed[word]; bits != 0;
           bits &= bits - 1)
        visit(32 * word + lowest_bit(bits));
    }
  }
};

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace repliq::detail
