#pragma once

#include <cstddef>
#include <cstdint>

#include "core/byte_axis.hpp"
#include "core/combination.hpp"
#include "core/conversion.hpp"
#include "core/digest.hpp"
#include "core/elements.hpp"

// What one GPU thread does in each kernel. The host can run these too, which is how they are tested
// without a GPU.
namespace repliq::detail {

inline constexpr unsigned threads_per_block = 256;

struct alignas(16) WordPair {
  std::uint64_t low;
  std::uint64_t high;
};

/// A strided array and a packed one, counted in units: the widest loads that their alignment
/// allows.
struct StridedArgs {
  enum class Action { gather, scatter, fill };
  /// Each axis at least doubles the size, so no array has more.
  static constexpr int most_axes = 64;

  /// What a fill repeats, in place of a packed array.
  WordPair pattern;
  Action action;
  std::byte* packed;
  std::byte* strided;
  std::int64_t units;
  std::int64_t unit_bytes;
  int axes;
  // Innermost first, with strides in bytes. Device code cannot index a std::array.
  std::int64_t counts[most_axes];   // NOLINT(modernize-avoid-c-arrays)
  std::int64_t strides[most_axes];  // NOLINT(modernize-avoid-c-arrays)
};

template <class Unit>
REPLIQ_HOST_DEVICE void move_units(const StridedArgs& args, std::int64_t first, std::int64_t step) {
  for (std::int64_t unit = first; unit < args.units; unit += step) {
    std::uint64_t rest = unit;
    std::int64_t offset = 0;
    for (int axis = 0; axis < args.axes - 1; ++axis)
      offset += static_cast<std::int64_t>(divide(rest, args.counts[axis])) * args.strides[axis];
    offset += static_cast<std::int64_t>(rest) * args.strides[args.axes - 1];
    Unit& strided = *reinterpret_cast<Unit*>(args.strided + offset);
    if (args.action == StridedArgs::Action::gather) {
      reinterpret_cast<Unit*>(args.packed)[unit] = strided;
    } else if (args.action == StridedArgs::Action::scatter) {
      strided = reinterpret_cast<const Unit*>(args.packed)[unit];
    } else if constexpr (sizeof(Unit) == sizeof(WordPair)) {
      strided = args.pattern;
    } else {
      strided = static_cast<Unit>(args.pattern.low >> (unit * sizeof(Unit) % 8 * 8));
    }
  }
}

REPLIQ_HOST_DEVICE inline void strided_thread(const StridedArgs& args, std::int64_t thread,
                                              std::int64_t threads) {
  switch (args.unit_bytes) {
    case 16:
      return move_units<WordPair>(args, thread, threads);
    case 8:
      return move_units<std::uint64_t>(args, thread, threads);
    case 4:
      return move_units<std::uint32_t>(args, thread, threads);
    case 2:
      return move_units<std::uint16_t>(args, thread, threads);
    default:
      return move_units<std::uint8_t>(args, thread, threads);
  }
}

/// A Combination of one dtype, with its operands in the argument itself.
struct CombineArgs {
  static constexpr int most_sources = 64;

  DType dtype;
  Bound bound;
  int source_count;
  std::int64_t count;
  std::byte* target;
  const std::byte* sources[most_sources];  // NOLINT(modernize-avoid-c-arrays)
  double weights[most_sources];            // NOLINT(modernize-avoid-c-arrays)
};

REPLIQ_HOST_DEVICE inline void combine_thread(const CombineArgs& args, std::int64_t thread,
                                              std::int64_t threads) {
  const Combination job{args.dtype,   args.dtype,   args.count,   args.source_count, 1,
                        args.sources, args.weights, &args.target, args.bound};
  auto addresses = reinterpret_cast<std::uintptr_t>(args.target);
  for (int source = 0; source < args.source_count; ++source)
    addresses |= reinterpret_cast<std::uintptr_t>(args.sources[source]);
  with_types(job, [&](auto source, auto target, auto bounded) {
    using Source = decltype(source);
    using Target = decltype(target);
    constexpr bool is_bounded = decltype(bounded)::value;
    constexpr int lanes = vector_lanes<Source, Target>;
    const std::int64_t vectors = addresses % vector_bytes == 0 ? job.count / lanes : 0;
    for (std::int64_t vector = thread; vector < vectors; vector += threads)
      combine_lanes<Source, Target, lanes, is_bounded, true>(job, vector * lanes);
    for (std::int64_t at = vectors * lanes + thread; at < job.count; at += threads)
      combine_lanes<Source, Target, 1, is_bounded>(job, at);
  });
}

/// The part of an array that one block hashes.
struct DigestPiece {
  const std::byte* data;
  std::uint64_t bytes;
  std::uint64_t first_word;
};

struct DigestArgs {
  const DigestPiece* pieces;
  /// One for each piece.
  std::uint64_t* sums;
};

/// One thread's share of a piece's sum.
REPLIQ_HOST_DEVICE inline std::uint64_t digest_thread(const DigestPiece& piece, unsigned thread) {
  const std::uint64_t pairs = piece.bytes / sizeof(WordPair);
  std::uint64_t sum = 0;
  for (std::uint64_t i = thread; i < pairs; i += threads_per_block) {
    const WordPair pair = reinterpret_cast<const WordPair*>(piece.data)[i];
    const std::uint64_t position = piece.first_word + 2 * i;
    sum += digest_term(pair.low, position) + digest_term(pair.high, position + 1);
  }
  // At most two words are left, for the first two threads.
  const std::uint64_t word = 2 * pairs + thread;
  if (8 * word < piece.bytes) {
    const std::uint64_t left = piece.bytes - 8 * word;
    sum += digest_term(padded_word(piece.data + 8 * word, left < 8 ? left : 8),
                       piece.first_word + word);
  }
  return sum;
}

}  // namespace repliq::detail
