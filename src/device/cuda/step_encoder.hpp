#pragma once

#include "device/cuda/step_block.hpp"

// A delta is coded in two kernels. One writes each block to a slot of its own, as none knows the
// size of those before it, and one joins the slots in pinned memory.
namespace repliq::detail {

struct EncodeArgs {
  StepJob job;
  std::uint32_t* slots;
  /// The delta's size in words, and then as much of the delta as has room.
  std::uint32_t* size;
  std::uint32_t* out;
  std::size_t out_words;

  REPLIQ_HOST_DEVICE std::size_t slot_words() const { return 1 + job.block_bytes() / 4; }
  REPLIQ_HOST_DEVICE std::uint32_t* slot(std::size_t index) const {
    return slots + index * slot_words();
  }
  /// No block is longer than its values and two words.
  std::size_t slots_bytes() const { return (job.bytes + 3) / 4 * 4 + 4 * job.blocks(); }
};

struct EncoderMemory {
  BlockMasks masks;
  /// For the gaps of each class and then the steps, where each thread's codes start in the lists:
  /// in the unary stream in the high half, and in the binary stream in the low half.
  ThreadSums starts[class_count + 1];  // NOLINT(modernize-avoid-c-arrays)
  std::uint32_t unit_exponent;
};

template <class Element>
class BlockEncoder {
 public:
  REPLIQ_HOST_DEVICE BlockEncoder(const StepJob& block, EncoderMemory& memory, std::uint32_t* slot)
      : block_(block), elements_(block.elements()), memory_(memory), slot_(slot) {}

  template <class Team>
  REPLIQ_HOST_DEVICE void run(Team& team) {
    if (compare(team) == 0) return write_header(team);
    choose_orders(team);

    std::uint64_t firsts[class_count + 1];  // NOLINT(modernize-avoid-c-arrays)
    std::uint64_t total = 0;
    for (unsigned list = 0; list <= class_count; ++list) {
      firsts[list] = total;
      total += team.scan(memory_.starts[list], [&](unsigned thread) {
        std::uint64_t lengths = 0;
        for_each_code(list, thread, [&](const Code<Word>& code) { lengths += lengths_of(code); });
        return lengths;
      });
    }
    header_.set_sizes((total >> 32) + 1, total & 0xffffffff, block_.bytes);
    write_header(team);
    if (header_.is_stored()) return;

    std::uint32_t* unary = slot_ + BlockHeader::words;
    std::uint32_t* binary = unary + header_.unary_words;
    team.each([&](unsigned thread) {
      if (thread == 0) put(unary, total >> 32, 1);
      for (unsigned list = 0; list <= class_count; ++list) {
        std::uint64_t next = firsts[list] + memory_.starts[list][thread];
        for_each_code(list, thread, [&](const Code<Word>& code) {
          put(unary, next >> 32, code.unary_length > 0 ? 1 : 0);
          put(binary, next & 0xffffffff, code.bits);
          next += lengths_of(code);
        });
      }
    });
  }

 private:
  using Word = WordFor<Element>;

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

  /// Builds the masks, and returns how many elements have changed.
  template <class Team>
  REPLIQ_HOST_DEVICE unsigned compare(Team& team) {
    const StepRule<Word> rule(block_.type, header_);
    const std::uint64_t sample = team.scan(memory_.starts[0], [&](unsigned thread) {
      const std::uint64_t exponent = thread < elements_ ? rule.exponent(old_at(thread)) : 0;
      return exponent << 32 | (exponent != 0 ? 1 : 0);
    });
    header_.set_pivot(sample >> 32, sample & 0xffffffff);
    team.each([&](unsigned thread) {
      if (thread == 0) memory_.unit_exponent = 0;
      for (unsigned first = 8 * thread; first < block_elements; first += 8 * threads_per_block) {
        const auto old = Eight<Element>::load(block_.base, first, elements_);
        const auto now = Eight<Element>::load(block_.values, first, elements_);
        unsigned changes = 0;
        for (unsigned i = 0; i < 8; ++i) {
          if (old.at[i] != now.at[i]) changes |= 1U << i;
        }
        memory_.masks.describe(first, old, changes, rule, header_);
      }
    });
    const auto count = [&](bool only_changed) {
      return team.scan(memory_.starts[0], [&](unsigned thread) {
        return memory_.masks.count(thread, elements_, only_changed);
      });
    };
    members_ = count(false);
    const std::uint64_t changes = count(true);
    for (unsigned index = 0; index < class_count; ++index)
      header_.changed[index] = BlockMasks::of_class(changes, index);
    const unsigned changed = header_.gaps();
    if (counts_as_dense(changed, elements_)) {
      for (std::uint16_t& of_class : header_.changed) of_class = 0;
    }
    return changed;
  }

  template <class Team>
  REPLIQ_HOST_DEVICE void choose_orders(Team& team) {
    const StepRule<Word> rule(block_.type, header_);
    const std::uint64_t sums = team.scan(memory_.starts[0], [&](unsigned thread) {
      StepTally tally;
      memory_.masks.for_each_step(thread, elements_, header_.is_dense(),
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

  /// Calls `visit` with each code that a thread's elements have in a list.
  template <class Visit>
  REPLIQ_HOST_DEVICE void for_each_code(unsigned list, unsigned thread, Visit visit) const {
    const BlockMasks& masks = memory_.masks;
    if (list == class_count) {
      const StepRule<Word> rule(block_.type, header_);
      return masks.for_each_step(thread, elements_, header_.is_dense(),
                                 [&](unsigned at) { visit(rule.code(old_at(at), now_at(at))); });
    }
    if (header_.gaps_of(list) == 0) return;
    const unsigned order = gap_order(BlockMasks::of_class(members_, list), header_.gaps_of(list));
    for (unsigned word = thread * words_per_thread; word < (thread + 1) * words_per_thread;
         ++word) {
      for (std::uint32_t bits = masks.changed[word] & masks.members(list, word, elements_);
           bits != 0; bits &= bits - 1)
        visit(Code<Word>::of(gap_before(list, word, ~bits & (bits - 1)), order));
    }
  }
  /// Counts a class's members back to its last change, from the bits `below` in `word`.
  REPLIQ_HOST_DEVICE unsigned gap_before(unsigned index, unsigned word, std::uint32_t below) const {
    for (unsigned gap = 0;; below = ~0U, --word) {
      const std::uint32_t members = memory_.masks.members(index, word, elements_) & below;
      const std::uint32_t changes = memory_.masks.changed[word] & members;
      if (changes != 0) return gap + count_bits(members >> (bit_length(changes) - 1) >> 1);
      gap += count_bits(members);
      if (word == 0) return gap;
    }
  }

  /// And after it the values of a stored block, or zeros for the streams.
  template <class Team>
  REPLIQ_HOST_DEVICE void write_header(Team& team) const {
    const std::size_t words = header_.block_words(block_.bytes);
    team.each([&](unsigned thread) {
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

  const StepJob block_;
  const unsigned elements_;
  EncoderMemory& memory_;
  std::uint32_t* const slot_;
  BlockHeader header_{};
  std::uint64_t members_ = 0;
};

template <class Team>
REPLIQ_HOST_DEVICE void encode_team(Team& team, const EncodeArgs& args, std::size_t index,
                                    EncoderMemory& memory) {
  with_width(args.job.type, [&](auto zero) {
    BlockEncoder<decltype(zero)>(args.job.block(index), memory, args.slot(index)).run(team);
  });
}

template <class Team>
REPLIQ_HOST_DEVICE void join_team(Team& team, const EncodeArgs& args, std::size_t index,
                                  ThreadSums& memory) {
  const auto words_of = [&](std::size_t block) {
    BlockHeader header{};
    header.unary_words = *args.slot(block) & 0xffff;
    header.binary_words = *args.slot(block) >> 16;
    return header.block_words(args.job.block(block).bytes);
  };
  const std::uint64_t start = team.scan(memory, [&](unsigned thread) {
    std::uint64_t words = 0;
    for (std::size_t block = thread; block < index; block += threads_per_block)
      words += words_of(block);
    return words;
  });
  const std::size_t end = start + words_of(index);
  team.each([&](unsigned thread) {
    if (thread == 0 && index + 1 == args.job.blocks()) *args.size = end;
    for (std::size_t at = start + thread; at < end && end <= args.out_words;
         at += threads_per_block)
      args.out[at] = args.slot(index)[at - start];
  });
}

}  // namespace repliq::detail
