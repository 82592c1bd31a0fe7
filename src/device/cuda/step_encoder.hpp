#pragma once

#include "device/cuda/step_block.hpp"

// A delta is coded in two kernels. One writes each block to a slot of its own, as none knows the
// size of those before it, and one joins the slots in pinned memory.
namespace repliq::detail {

struct EncodeArgs {
  StepJob job;
  /// On the device: each block's size in words, and then the slots.
  std::uint32_t* scratch;
  /// In pinned memory: each block's part of the digest, the delta's size in words, and as much of
  /// the delta as has room.
  std::uint64_t* digests;
  std::uint32_t* size;
  std::uint32_t* out;
  std::size_t out_words;

  REPLIQ_HOST_DEVICE std::uint32_t* slot(std::size_t index) const {
    return scratch + job.blocks() + index * (1 + job.block_bytes() / 4);
  }
  /// No block is longer than its values and two words.
  static std::size_t scratch_bytes(const StepJob& job) {
    return (job.bytes + 3) / 4 * 4 + 8 * job.blocks();
  }
};

struct EncoderMemory {
  BlockMasks masks;
  /// Where each thread's codes start among the gaps and among the steps: in the unary stream in the
  /// high half, and in the binary stream in the low half.
  ThreadSums gap_starts;
  ThreadSums step_starts;
  std::uint32_t unit_exponent;
};

template <class Element>
class BlockEncoder {
 public:
  REPLIQ_HOST_DEVICE BlockEncoder(const EncodeArgs& args, std::size_t index, EncoderMemory& memory)
      : args_(args),
        index_(index),
        block_(args.job.block(index)),
        elements_(block_.elements()),
        memory_(memory),
        slot_(args.slot(index)) {}

  template <class Team>
  REPLIQ_HOST_DEVICE void run(Team& team) {
    compare(team);
    if (steps_ == 0) return write_header(team);
    choose_orders(team);

    const std::uint64_t gaps = team.scan(memory_.gap_starts, [&](unsigned thread) {
      std::uint64_t lengths = 0;
      for_each_gap(thread, [&](const Code<Word>& code) { lengths += lengths_of(code); });
      return lengths;
    });
    const std::uint64_t total = gaps + team.scan(memory_.step_starts, [&](unsigned thread) {
      std::uint64_t lengths = 0;
      for_each_step(thread, [&](const Code<Word>& code) { lengths += lengths_of(code); });
      return lengths;
    });
    header_.set_sizes((total >> 32) + 1, total & 0xffffffff, block_.bytes);
    write_header(team);
    if (header_.is_stored()) return;

    std::uint32_t* unary = slot_ + BlockHeader::words;
    std::uint32_t* binary = unary + header_.unary_words;
    team.each([&](unsigned thread) {
      if (thread == 0) put(unary, total >> 32, 1);
      std::uint64_t next = memory_.gap_starts[thread];
      const auto write = [&](const Code<Word>& code) {
        put(unary, next >> 32, code.unary_length > 0 ? 1 : 0);
        put(binary, next & 0xffffffff, code.bits);
        next += lengths_of(code);
      };
      for_each_gap(thread, write);
      next = gaps + memory_.step_starts[thread];
      for_each_step(thread, write);
    });
  }

 private:
  using Word = WordFor<Element>;
  struct Versions {
    Eight<Element> old;
    Eight<Element> now;
  };

  REPLIQ_HOST_DEVICE static std::uint64_t lengths_of(const Code<Word>& code) {
    return std::uint64_t{code.unary_length} << 32 | code.width;
  }
  /// Into a stream that starts out as zeros.
  REPLIQ_HOST_DEVICE static void put(std::uint32_t* stream, std::uint32_t position,
                                     std::uint64_t bits) {
    for (; bits != 0; position = (position | 31) + 1) {
      set_bits(stream + position / 32, static_cast<std::uint32_t>(bits << position % 32));
      bits >>= 32 - position % 32;
    }
  }
  REPLIQ_HOST_DEVICE Word old_at(unsigned position) const {
    return reinterpret_cast<const Element*>(block_.base)[position];
  }
  REPLIQ_HOST_DEVICE Word now_at(unsigned position) const {
    return reinterpret_cast<const Element*>(block_.values)[position];
  }

  /// Builds the masks and the digest in one pass over the values, and counts the changes.
  template <class Team>
  REPLIQ_HOST_DEVICE void compare(Team& team) {
    const StepRule<Word> rule(block_.type, header_);
    const std::uint64_t sample = team.scan(memory_.step_starts, [&](unsigned thread) {
      const std::uint64_t exponent = thread < elements_ ? rule.exponent(old_at(thread)) : 0;
      return exponent << 32 | (exponent != 0 ? 1 : 0);
    });
    header_.set_pivot(sample >> 32, sample & 0xffffffff);
    digest_ = team.scan(memory_.step_starts, [&](unsigned thread) {
      if (thread == 0) memory_.unit_exponent = 0;
      const std::uint64_t first_word = index_ * block_.block_bytes() / 8;
      std::uint64_t digest = 0;
      const auto load = [&](unsigned first) {
        return Versions{Eight<Element>::load(block_.base, first, elements_),
                        Eight<Element>::load(block_.values, first, elements_)};
      };
      for_each_eight(thread, load, [&](unsigned first, const Versions& both) {
        memory_.masks.describe(first, both.old, both.now.differences_from(both.old), block_.type,
                               header_);
        digest += both.now.digest(first_word, first, elements_);
      });
      return digest;
    });
    const std::uint64_t changes = memory_.masks.count_changes(team, elements_);
    steps_ = BlockMasks::of_all_classes(changes);
    if (steps_ == 0) return;
    if (counts_as_dense(steps_, elements_)) {
      steps_ = elements_;
      return;
    }
    for (unsigned index = 0; index < class_count; ++index)
      header_.changed[index] = BlockMasks::of_class(changes, index);
    members_ = memory_.masks.count_members(team, elements_);
  }

  template <class Team>
  REPLIQ_HOST_DEVICE void choose_orders(Team& team) {
    const StepRule<Word> rule(block_.type, header_);
    const std::uint64_t sums = team.scan(memory_.step_starts, [&](unsigned thread) {
      StepTally tally;
      memory_.masks.for_each_step({thread, steps_}, header_.is_dense(),
                                  [&](unsigned at) { rule.count(tally, old_at(at), now_at(at)); });
#ifdef __CUDA_ARCH__
      if (tally.large > 0) atomicMax(&memory_.unit_exponent, tally.unit_exponent);
#else
      if (tally.unit_exponent > memory_.unit_exponent) memory_.unit_exponent = tally.unit_exponent;
#endif
      return std::uint64_t{tally.large} << 32 | tally.magnitude;
    });
    header_.set_orders({static_cast<std::uint32_t>(sums >> 32), static_cast<std::uint32_t>(sums),
                        memory_.unit_exponent});
  }

  /// Each calls `visit` with the codes in a thread's share of its list.
  template <class Visit>
  REPLIQ_HOST_DEVICE void for_each_step(unsigned thread, Visit visit) const {
    const StepRule<Word> rule(block_.type, header_);
    memory_.masks.for_each_step({thread, steps_}, header_.is_dense(),
                                [&](unsigned at) { visit(rule.code(old_at(at), now_at(at))); });
  }
  template <class Visit>
  REPLIQ_HOST_DEVICE void for_each_gap(unsigned thread, Visit visit) const {
    const Share gaps(thread, header_.gaps());
    gaps.for_each_class(header_, [&](unsigned index, unsigned begin, unsigned end) {
      const unsigned order =
          gap_order(BlockMasks::of_class(members_, index), header_.gaps_of(index));
      // A gap starts at the change before it, which for the first is another thread's.
      bool is_own = begin == 0;
      unsigned passed = 0;
      memory_.masks.for_each_change(index, is_own ? 0 : begin - 1, end, [&](unsigned position) {
        const unsigned rank = memory_.masks.rank_of(index, position);
        if (is_own) visit(Code<Word>::of(rank - passed, order));
        is_own = true;
        passed = rank + 1;
      });
    });
  }

  /// And after it the values of a stored block, or zeros for the streams.
  template <class Team>
  REPLIQ_HOST_DEVICE void write_header(Team& team) const {
    const std::size_t words = header_.block_words(block_.bytes);
    team.each([&](unsigned thread) {
      if (thread == 0) args_.scratch[index_] = words;
      if (thread == 0) args_.digests[index_] = digest_;
      const std::size_t header_words = header_.is_stored() || words == 1 ? 1 : BlockHeader::words;
      if (thread == 0 && header_words == 1) std::memcpy(slot_, &header_, 4);
      if (thread == 0 && header_words > 1) std::memcpy(slot_, &header_, sizeof header_);
      for (std::size_t word = header_words + thread; word < words; word += threads_per_block) {
        if (!header_.is_stored()) {
          slot_[word] = 0;
        } else if (4 * word <= block_.bytes) {
          slot_[word] = reinterpret_cast<const std::uint32_t*>(block_.values)[word - 1];
        } else {
          slot_[word] = padded_word(block_.values + 4 * (word - 1), block_.bytes % 4);
        }
      }
    });
  }

  const EncodeArgs& args_;
  const std::size_t index_;
  const StepJob block_;
  const unsigned elements_;
  EncoderMemory& memory_;
  std::uint32_t* const slot_;
  BlockHeader header_{};
  std::uint64_t digest_ = 0;
  std::uint64_t members_ = 0;
  unsigned steps_ = 0;
};

template <class Team>
REPLIQ_HOST_DEVICE void encode_team(Team& team, const EncodeArgs& args, std::size_t index,
                                    EncoderMemory& memory) {
  with_width(args.job.type,
             [&](auto zero) { BlockEncoder<decltype(zero)>(args, index, memory).run(team); });
}

template <class Team>
REPLIQ_HOST_DEVICE void join_team(Team& team, const EncodeArgs& args, std::size_t index,
                                  ThreadSums& memory) {
  const std::uint64_t start = team.scan(memory, [&](unsigned thread) {
    std::uint64_t words = 0;
    for (std::size_t block = thread; block < index; block += threads_per_block)
      words += args.scratch[block];
    return words;
  });
  const std::size_t end = start + args.scratch[index];
  team.each([&](unsigned thread) {
    if (thread == 0 && index + 1 == args.job.blocks()) *args.size = end;
    for (std::size_t at = start + thread; at < end && end <= args.out_words;
         at += threads_per_block)
      args.out[at] = args.slot(index)[at - start];
  });
}

}  // namespace repliq::detail
