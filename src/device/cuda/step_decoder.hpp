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
  /// In pinned memory: the word at which each block starts.
  const std::uint32_t* starts;
};

struct DecoderMemory {
  BlockMasks masks;
  /// Each counts what the threads below have: members of each class, ones in their part of the
  /// unary stream, unary codes, bits of the binary stream, and members that their gaps pass.
  ThreadSums members_before;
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
    const StepRule<Word> rule(block_.type, header_);
    team.each([&](unsigned thread) {
      for (unsigned first = 8 * thread; first < block_elements; first += 8 * threads_per_block) {
        const auto old = Eight<Element>::load(block_.base, first, elements_);
        if (block_.values != block_.base) old.store(block_.values, first, elements_);
        if (!header_.is_dense()) memory_.masks.describe(first, old, 0, rule, header_);
      }
    });
    if (header_.is_unchanged()) return;

    team.scan(memory_.ones_before, [&](unsigned thread) {
      std::uint64_t ones = 0;
      for (unsigned word = 0; word < unary_share(); ++word)
        ones += count_bits(unary_word(thread * unary_share() + word));
      return ones;
    });
    if (!header_.is_dense()) {
      const std::uint64_t members = team.scan(memory_.members_before, [&](unsigned thread) {
        return memory_.masks.count(thread, elements_, false);
      });
      for (unsigned index = 0; index < class_count; ++index) {
        if (header_.gaps_of(index) > 0) mark(team, index, BlockMasks::of_class(members, index));
      }
    }
    apply_steps(team, rule);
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
        const unsigned thread = last_not_above(decoder_.memory_.ones_before, code_, 0, ~0ULL);
        std::uint64_t skip = code_ - decoder_.memory_.ones_before[thread];
        word_ = thread * decoder_.unary_share();
        while (word_ < decoder_.header_.unary_words &&
               count_bits(rest_ = decoder_.unary_word(word_)) <= skip) {
          skip -= count_bits(rest_);
          ++word_;
        }
        for (unsigned one = 0; one < skip && rest_ != 0; ++one) rest_ &= rest_ - 1;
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

  /// The last thread whose sum, or the field of it at `shift`, is at most `limit`.
  REPLIQ_HOST_DEVICE static unsigned last_not_above(const ThreadSums& sums, std::uint64_t limit,
                                                    unsigned shift, std::uint64_t field) {
    unsigned thread = 0;
    for (unsigned step = threads_per_block / 2; step > 0; step /= 2)
      thread += (sums[thread + step] >> shift & field) <= limit ? step : 0;
    return thread;
  }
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

  /// Reads one class's gaps, an equal share on each thread, and marks its changed members.
  template <class Team>
  REPLIQ_HOST_DEVICE void mark(Team& team, unsigned index, unsigned members) {
    const unsigned count = header_.gaps_of(index);
    const unsigned share = (count + threads_per_block - 1) / threads_per_block;
    const unsigned order = gap_order(members, count);
    // Calls `visit` with how many members each of a thread's gaps passes, and returns its end.
    const auto read = [&](unsigned thread, std::uint64_t first_bit, auto visit) {
      Reader reader(*this, codes_read_ + thread * share, first_bit);
      for (unsigned at = thread * share; at < count && at < (thread + 1) * share; ++at)
        visit(reader.next(order) % block_elements + 1);
      return reader.bit();
    };
    const std::uint64_t bits = team.scan(
        memory_.bits_before, [&](unsigned thread) { return read(thread, 0, [](unsigned) {}); });
    team.scan(memory_.ranks_before, [&](unsigned thread) {
      std::uint64_t passed = 0;
      read(thread, bits_read_ + memory_.bits_before[thread],
           [&](unsigned more) { passed += more; });
      return passed;
    });
    team.each([&](unsigned thread) {
      std::uint64_t passed = memory_.ranks_before[thread];
      read(thread, bits_read_ + memory_.bits_before[thread], [&](unsigned more) {
        if ((passed += more) <= members) mark_member(index, passed - 1);
      });
    });
    codes_read_ += count;
    bits_read_ += bits;
  }
  REPLIQ_HOST_DEVICE void mark_member(unsigned index, unsigned rank) const {
    const unsigned thread = last_not_above(memory_.members_before, rank, 16 * index, 0xffff);
    rank -= BlockMasks::of_class(memory_.members_before[thread], index);
    unsigned word = thread * words_per_thread;
    std::uint32_t members = 0;
    for (; count_bits(members = memory_.masks.members(index, word, elements_)) <= rank; ++word)
      rank -= count_bits(members);
    for (; rank > 0; --rank) members &= members - 1;
    set_bits(&memory_.masks.changed[word], members & (0U - members));
  }

  template <class Team>
  REPLIQ_HOST_DEVICE void apply_steps(Team& team, const StepRule<Word>& rule) const {
    auto* const values = reinterpret_cast<Element*>(block_.values);
    const auto for_each_value = [&](unsigned thread, auto visit) {
      memory_.masks.for_each_step(thread, elements_, header_.is_dense(),
                                  [&](unsigned at) { visit(values[at]); });
    };
    team.scan(memory_.codes_before, [&](unsigned thread) {
      std::uint64_t codes = 0;
      for_each_value(thread, [&](Word old) { codes += rule.has_unary(old) ? 1 : 0; });
      return codes;
    });
    team.scan(memory_.bits_before, [&](unsigned thread) {
      Reader reader(*this, codes_read_ + memory_.codes_before[thread], 0);
      for_each_value(thread, [&](Word old) { reader.next(rule.order(old), rule.has_unary(old)); });
      return reader.bit();
    });
    team.each([&](unsigned thread) {
      Reader reader(*this, codes_read_ + memory_.codes_before[thread],
                    bits_read_ + memory_.bits_before[thread]);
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
  std::uint64_t codes_read_ = 0;
  std::uint64_t bits_read_ = 0;
};

template <class Team>
REPLIQ_HOST_DEVICE void decode_team(Team& team, const DecodeArgs& args, std::size_t index,
                                    DecoderMemory& memory) {
  team.each([&](unsigned thread) {
    if (thread == 0) memory.start = args.starts[index];
  });
  with_width(args.job.type, [&](auto zero) {
    BlockDecoder<decltype(zero)>(args.job.block(index), memory, args.delta + memory.start)
        .run(team);
  });
}

}  // namespace repliq::detail
