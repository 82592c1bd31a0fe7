#pragma once

#include "device/cuda/step_block.hpp"

// The kernel that applies a delta. Its blocks have the sizes that their headers say, but may hold
// anything else: it then writes wrong values, and nothing outside them.
namespace repliq::detail {

struct DecodeArgs {
  /// Its base may be the values themselves.
  StepJob job;
  const std::uint32_t* delta;
  std::size_t delta_words;
  /// In pinned memory: the word at which each block starts, and its part of the values' digest.
  const std::uint32_t* starts;
  std::uint64_t* digests;
};

struct DecoderMemory {
  BlockMasks masks;
  /// Each counts what the threads below have: ones in their part of the unary stream, unary codes,
  /// bits of the binary stream, and members of each class that their gaps pass.
  ThreadSums ones_before;
  ThreadSums codes_before;
  ThreadSums bits_before;
  ThreadSums ranks_before;
  std::uint32_t start;
};

template <class Element>
class BlockDecoder {
 public:
  REPLIQ_HOST_DEVICE BlockDecoder(const StepJob& block, DecoderMemory& memory,
                                  const std::uint32_t* words)
      : block_(block), elements_(block.elements()), memory_(memory), words_(words) {
    header_.unary_words = *words & 0xffff;
    header_.binary_words = *words >> 16;
    if (!header_.is_stored() && !header_.is_unchanged())
      std::memcpy(&header_, words, sizeof header_);
  }

  template <class Team>
  REPLIQ_HOST_DEVICE void run(Team& team) {
    if (header_.is_stored()) return team.each([&](unsigned thread) { copy_stored(thread); });
    team.each([&](unsigned thread) {
      const auto load = [&](unsigned first) {
        return Eight<Element>::load(block_.base, first, elements_);
      };
      for_each_eight(thread, load, [&](unsigned first, const Eight<Element>& old) {
        if (block_.values != block_.base) old.store(block_.values, first, elements_);
        if (!header_.is_dense()) memory_.masks.describe(first, old, 0, block_.type, header_);
      });
    });
    if (header_.is_unchanged()) return;

    team.scan(memory_.ones_before, [&](unsigned thread) {
      std::uint64_t ones = 0;
      for (unsigned word = 0; word < unary_share(); ++word)
        ones += count_bits(unary_word(thread * unary_share() + word));
      return ones;
    });
    apply_steps(team, header_.is_dense() ? elements_ : mark_changes(team));
  }

 private:
  using Word = WordFor<Element>;

  /// Reads codes, from any one on. Past the end of a stream it finds zeros.
  class Reader {
   public:
    REPLIQ_HOST_DEVICE Reader(const BlockDecoder& decoder, std::uint64_t code, std::uint64_t bit)
        : decoder_(decoder), code_(code), bit_(bit) {}

    REPLIQ_HOST_DEVICE std::uint64_t bit() const { return bit_; }
    REPLIQ_HOST_DEVICE Word next(unsigned order, bool has_unary = true) {
      const unsigned length = has_unary ? next_length() : 0;
      const unsigned width = Code<Word>::width_of(length, order);
      std::uint64_t bits = 0;
      for (unsigned got = 0; got < width; got += 32 - (bit_ + got) % 32)
        bits |= std::uint64_t{decoder_.binary_word((bit_ + got) / 32) >> (bit_ + got) % 32} << got;
      bit_ += width;
      return Code<Word>{length, width, static_cast<Word>(bits)}.value(order);
    }

   private:
    REPLIQ_HOST_DEVICE unsigned next_length() {
      if (!has_begun_) {
        const unsigned thread = last_not_above(decoder_.memory_.ones_before, code_,
                                               [](std::uint64_t ones) { return ones; });
        std::uint64_t skip = code_ - decoder_.memory_.ones_before[thread];
        word_ = thread * decoder_.unary_share();
        while (word_ < decoder_.header_.unary_words &&
               count_bits(rest_ = decoder_.unary_word(word_)) <= skip) {
          skip -= count_bits(rest_);
          ++word_;
        }
        rest_ &= ~0U << bit_of_rank(rest_, skip);
        has_begun_ = true;
      }
      const unsigned start = 32 * word_ + lowest_bit(rest_);
      rest_ &= rest_ - 1;
      while (rest_ == 0 && word_ < decoder_.header_.unary_words)
        rest_ = decoder_.unary_word(++word_);
      return 32 * word_ + lowest_bit(rest_) - start;
    }

    const BlockDecoder& decoder_;
    std::uint64_t code_;
    std::uint64_t bit_;
    bool has_begun_ = false;
    /// The word of the unary stream in which the next code starts, and its bits from there on.
    unsigned word_ = 0;
    std::uint32_t rest_ = 0;
  };

  REPLIQ_HOST_DEVICE unsigned unary_share() const {
    return (header_.unary_words + threads_per_block - 1) / threads_per_block;
  }
  REPLIQ_HOST_DEVICE std::uint32_t unary_word(std::size_t word) const {
    return word < header_.unary_words ? words_[BlockHeader::words + word] : 0;
  }
  REPLIQ_HOST_DEVICE std::uint32_t binary_word(std::size_t word) const {
    return word < header_.binary_words ? words_[BlockHeader::words + header_.unary_words + word]
                                       : 0;
  }

  REPLIQ_HOST_DEVICE void copy_stored(unsigned thread) const {
    for (std::size_t word = thread; word < block_.bytes / 4; word += threads_per_block)
      reinterpret_cast<std::uint32_t*>(block_.values)[word] = words_[1 + word];
    if (const std::size_t at = block_.bytes / 4 * 4 + thread; at < block_.bytes)
      block_.values[at] = reinterpret_cast<const std::byte*>(words_ + 1)[at];
  }

  /// Reads the gaps, marks the changed elements, and returns their number.
  template <class Team>
  REPLIQ_HOST_DEVICE unsigned mark_changes(Team& team) {
    BlockMasks& masks = memory_.masks;
    const std::uint64_t members = masks.count_members(team, elements_);
    // Calls `visit` with the class of each of a thread's gaps and with how many members it passes,
    // and returns where they end in the binary stream.
    const auto read = [&](unsigned thread, std::uint64_t first_bit, auto visit) {
      const Share gaps(thread, header_.gaps());
      Reader reader(*this, gaps.begin, first_bit);
      gaps.for_each_class(header_, [&](unsigned index, unsigned begin, unsigned end) {
        const unsigned order =
            gap_order(BlockMasks::of_class(members, index), header_.gaps_of(index));
        for (; begin < end; ++begin) visit(index, reader.next(order) % block_elements + 1);
      });
      return reader.bit();
    };
    gap_bits_ = team.scan(memory_.bits_before, [&](unsigned thread) {
      return read(thread, 0, [](unsigned, std::uint64_t) {});
    });
    team.scan(memory_.ranks_before, [&](unsigned thread) {
      std::uint64_t passed = 0;
      read(thread, memory_.bits_before[thread],
           [&](unsigned index, std::uint64_t more) { passed += more << 16 * index; });
      return passed;
    });
    team.each([&](unsigned thread) {
      std::uint64_t passed = memory_.ranks_before[thread];
      read(thread, memory_.bits_before[thread], [&](unsigned index, std::uint64_t more) {
        passed += more << 16 * index;
        const unsigned rank = BlockMasks::of_class(passed, index) - 1;
        if (rank >= BlockMasks::of_class(members, index)) return;
        const unsigned position = masks.member_at(index, rank);
        set_bits(&masks.changed[position / 32], 1U << position % 32);
      });
    });
    return BlockMasks::of_all_classes(masks.count_changes(team, elements_));
  }

  template <class Team>
  REPLIQ_HOST_DEVICE void apply_steps(Team& team, unsigned steps) const {
    const StepRule<Word> rule(block_.type, header_);
    auto* const values = reinterpret_cast<Element*>(block_.values);
    const auto for_each_value = [&](unsigned thread, auto visit) {
      memory_.masks.for_each_step({thread, steps}, header_.is_dense(),
                                  [&](unsigned at) { visit(values[at]); });
    };
    team.scan(memory_.codes_before, [&](unsigned thread) {
      std::uint64_t codes = 0;
      for_each_value(thread, [&](Word old) { codes += rule.has_unary(old) ? 1 : 0; });
      return codes;
    });
    team.scan(memory_.bits_before, [&](unsigned thread) {
      Reader reader(*this, header_.gaps() + memory_.codes_before[thread], 0);
      for_each_value(thread, [&](Word old) { reader.next(rule.order(old), rule.has_unary(old)); });
      return reader.bit();
    });
    team.each([&](unsigned thread) {
      Reader reader(*this, header_.gaps() + memory_.codes_before[thread],
                    gap_bits_ + memory_.bits_before[thread]);
      for_each_value(thread, [&](Element& value) {
        value = rule.apply(value, reader.next(rule.order(value), rule.has_unary(value)));
      });
    });
  }

  const StepJob block_;
  const unsigned elements_;
  DecoderMemory& memory_;
  const std::uint32_t* const words_;
  BlockHeader header_{};
  /// What the gaps take of the binary stream.
  std::uint64_t gap_bits_ = 0;
};

template <class Team>
REPLIQ_HOST_DEVICE void decode_team(Team& team, const DecodeArgs& args, std::size_t index,
                                    DecoderMemory& memory) {
  team.each([&](unsigned thread) {
    if (thread == 0) memory.start = args.starts[index];
  });
  const StepJob block = args.job.block(index);
  with_width(block.type, [&](auto zero) {
    BlockDecoder<decltype(zero)>(block, memory, args.delta + memory.start).run(team);
  });
  const DigestPiece piece{block.values, block.bytes, index * block.block_bytes() / 8};
  const std::uint64_t digest =
      team.scan(memory.bits_before, [&](unsigned thread) { return digest_thread(piece, thread); });
  team.each([&](unsigned thread) {
    if (thread == 0) args.digests[index] = digest;
  });
}

}  // namespace repliq::detail
