#pragma once

#include <cstddef>
#include <cstdint>

#include "core/step_format.hpp"
#include "device/cuda/eight.hpp"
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

/// The position of the set bit that has `rank` others below it.
REPLIQ_HOST_DEVICE inline unsigned bit_of_rank(std::uint32_t word, unsigned rank) {
  unsigned position = 0;
  for (unsigned step = 16; step > 0; step /= 2) {
    const unsigned end = position + step;
    if (count_bits(word << (32 - end)) <= rank) position = end;
  }
  return position;
}

/// The last thread whose sum, as `count_of` reads it, is at most `limit`.
template <class CountOf>
REPLIQ_HOST_DEVICE unsigned last_not_above(const ThreadSums& sums, std::uint64_t limit,
                                           CountOf count_of) {
  unsigned thread = 0;
  for (unsigned step = threads_per_block / 2; step > 0; step /= 2)
    thread += count_of(sums[thread + step]) <= limit ? step : 0;
  return thread;
}

/// One thread's part of a list. Changes cluster, so threads share them and not the elements.
struct Share {
  REPLIQ_HOST_DEVICE Share(unsigned thread, unsigned count) {
    const unsigned each = (count + threads_per_block - 1) / threads_per_block;
    begin = thread * each < count ? thread * each : count;
    end = begin + each < count ? begin + each : count;
  }

  /// For a share of a block's gaps. Calls `visit` with each class that has some of them, and with
  /// where they begin and end among that class's gaps.
  template <class Visit>
  REPLIQ_HOST_DEVICE void for_each_class(const BlockHeader& header, Visit visit) const {
    for (unsigned index = 0, first = 0; first < end; first += header.gaps_of(index++)) {
      const unsigned from = begin > first ? begin - first : 0;
      const unsigned to = end - first < header.gaps_of(index) ? end - first : header.gaps_of(index);
      if (from < to) visit(index, from, to);
    }
  }

  unsigned begin;
  unsigned end;
};

/// In shared memory: bits for each element of a block, and how many are set below each thread's
/// words. A count has 16 bits for each class.
struct alignas(16) BlockMasks {
  std::uint32_t changed[gpu_mask_words];
  /// The two bits of its class.
  std::uint32_t low[gpu_mask_words];
  std::uint32_t high[gpu_mask_words];
  ThreadSums members_before;
  ThreadSums changes_before;

  /// Writes all bits of the eight elements from `first` on.
  template <class Element>
  REPLIQ_HOST_DEVICE void describe(unsigned first, const Eight<Element>& old, unsigned changes,
                                   ElementType type, const BlockHeader& header) {
    const auto below = [&](unsigned index) {
      return old.exponents_below(header.class_floor(index), type);
    };
    reinterpret_cast<std::uint8_t*>(changed)[first / 8] = changes;
    reinterpret_cast<std::uint8_t*>(low)[first / 8] = below(0) ^ below(1) ^ below(2);
    reinterpret_cast<std::uint8_t*>(high)[first / 8] = below(1);
  }

  /// Each fills its table, and returns the count for the whole block.
  template <class Team>
  REPLIQ_HOST_DEVICE std::uint64_t count_members(Team& team, unsigned elements) {
    return team.scan(members_before,
                     [&](unsigned thread) { return count(thread, elements, false); });
  }
  template <class Team>
  REPLIQ_HOST_DEVICE std::uint64_t count_changes(Team& team, unsigned elements) {
    return team.scan(changes_before,
                     [&](unsigned thread) { return count(thread, elements, true); });
  }
  REPLIQ_HOST_DEVICE static unsigned of_class(std::uint64_t counts, unsigned index) {
    return counts >> 16 * index & 0xffff;
  }
  REPLIQ_HOST_DEVICE static unsigned of_all_classes(std::uint64_t counts) {
    const auto pairs = static_cast<std::uint32_t>(counts + (counts >> 32));
    return (pairs & 0xffff) + (pairs >> 16);
  }

  /// The position of the member of a class that has `rank` others before it.
  REPLIQ_HOST_DEVICE unsigned member_at(unsigned index, unsigned rank) const {
    return select(
        members_before, rank, [&](std::uint64_t counts) { return of_class(counts, index); },
        [&](unsigned word) { return members(index, word); });
  }
  /// How many members of a class come before a position.
  REPLIQ_HOST_DEVICE unsigned rank_of(unsigned index, unsigned position) const {
    const unsigned thread = position / 32 / words_per_thread;
    unsigned rank = of_class(members_before[thread], index);
    for (unsigned turn = 0; turn < words_per_thread; ++turn) {
      const unsigned word = thread * words_per_thread + turn;
      rank += count_bits(members(index, word) & bits_before(position, word));
    }
    return rank;
  }

  /// Calls `visit` with the position of each change in a class, from its `begin`th to its `end`th.
  template <class Visit>
  REPLIQ_HOST_DEVICE void for_each_change(unsigned index, unsigned begin, unsigned end,
                                          Visit visit) const {
    for_each_bit(
        begin, end, [&](std::uint64_t counts) { return of_class(counts, index); },
        [&](unsigned word) { return changed[word] & members(index, word); }, visit);
  }
  /// Calls `visit` with the position of each step in a share of a block's steps.
  template <class Visit>
  REPLIQ_HOST_DEVICE void for_each_step(Share steps, bool is_dense, Visit visit) const {
    if (is_dense) {
      for (unsigned position = steps.begin; position < steps.end; ++position) visit(position);
      return;
    }
    for_each_bit(
        steps.begin, steps.end, [](std::uint64_t counts) { return of_all_classes(counts); },
        [&](unsigned word) { return changed[word]; }, visit);
  }

 private:
  /// Past the block's end, some bits are set that stand for no element.
  REPLIQ_HOST_DEVICE std::uint32_t members(unsigned index, unsigned word) const {
    return ((index & 1) != 0 ? low[word] : ~low[word]) &
           ((index & 2) != 0 ? high[word] : ~high[word]);
  }
  /// The bits of a word that stand for the elements before a position.
  REPLIQ_HOST_DEVICE static std::uint32_t bits_before(unsigned position, unsigned word) {
    return (1ULL << clamped(static_cast<int>(position - 32 * word), 0, 32)) - 1;
  }
  REPLIQ_HOST_DEVICE std::uint64_t count(unsigned thread, unsigned elements,
                                         bool only_changed) const {
    std::uint64_t counts = 0;
    for (unsigned turn = 0; turn < words_per_thread; ++turn) {
      const unsigned word = thread * words_per_thread + turn;
      const std::uint32_t counted = only_changed ? changed[word] : bits_before(elements, word);
      for (unsigned index = 0; index < class_count; ++index)
        counts += std::uint64_t{count_bits(members(index, word) & counted)} << 16 * index;
    }
    return counts;
  }

  /// The position of the set bit that has `rank` others below it, in the mask that `bits_of` reads.
  template <class CountOf, class BitsOf>
  REPLIQ_HOST_DEVICE static unsigned select(const ThreadSums& before, unsigned rank,
                                            CountOf count_of, BitsOf bits_of) {
    const unsigned thread = last_not_above(before, rank, count_of);
    rank -= count_of(before[thread]);
    unsigned word = thread * words_per_thread;
    for (; count_bits(bits_of(word)) <= rank; ++word) rank -= count_bits(bits_of(word));
    return 32 * word + bit_of_rank(bits_of(word), rank);
  }
  /// The next set bit may be any distance away, so it is searched for unless it is near.
  template <class CountOf, class BitsOf, class Visit>
  REPLIQ_HOST_DEVICE void for_each_bit(unsigned begin, unsigned end, CountOf count_of,
                                       BitsOf bits_of, Visit visit) const {
    const unsigned near = end - begin > 3 ? 16 : 0;
    unsigned word = 0;
    std::uint32_t rest = 0;
    for (unsigned rank = begin; rank < end; ++rank, rest &= rest - 1) {
      REPLIQ_NO_UNROLL  // The ptxas of CUDA 13.0 unrolls this into loads from wrong addresses.
          for (unsigned tries = rank > begin ? near : 0; rest == 0 && tries > 0; --tries) rest =
              bits_of(++word);
      if (rest == 0) {
        const unsigned position = select(changes_before, rank, count_of, bits_of);
        word = position / 32;
        rest = bits_of(word) >> position % 32 << position % 32;
      }
      visit(32 * word + lowest_bit(rest));
    }
  }
};

/// Calls `use` with each of a thread's places in a block, and with what `load` has read there.
/// Several loads are under way at once, since each takes about a microsecond.
template <class Load, class Use>
REPLIQ_HOST_DEVICE void for_each_eight(unsigned thread, Load load, Use use) {
  using Loaded = decltype(load(0));
  constexpr unsigned stride = 8 * threads_per_block;
  constexpr unsigned batch = sizeof(Loaded) < 64 ? 64 / sizeof(Loaded) : 1;
  for (unsigned first = 8 * thread; first < block_elements; first += batch * stride) {
    Loaded loaded[batch];
    REPLIQ_UNROLL
    for (unsigned turn = 0; turn < batch; ++turn) loaded[turn] = load(first + turn * stride);
    REPLIQ_UNROLL
    for (unsigned turn = 0; turn < batch; ++turn) use(first + turn * stride, loaded[turn]);
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace repliq::detail
