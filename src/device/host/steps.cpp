#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "device/host/bit_streams.hpp"
#include "device/host/kernels.hpp"

// Highway compiles this file once for each instruction set. Those before AVX2 cannot shift each
// lane by its own count, and would gain nothing over the portable code.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/host/steps.cpp"
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4)
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "device/host/step_masks-inl.hpp"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace repliq::detail::HWY_NAMESPACE {

/// Codes are made and taken apart in vectors, and packed one by one. This many stay in the
/// first-level cache in between.
constexpr std::size_t batch = 512;

template <class Word>
struct Scratch {
  /// No code takes more than a Word and three bits of either stream.
  using Stream = std::array<std::uint64_t, block_elements*(sizeof(Word) + 4) / 8>;

  static Scratch& of_this_thread() {
    thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
    return *scratch;
  }

  Masks masks;
  alignas(64) std::array<std::uint16_t, block_elements + 8> positions;
  /// For each class, those of its changed members, after one entry for the start.
  std::array<std::array<std::uint16_t, block_elements + 1>, class_count> ranks;
  /// Where each code of the unary stream starts, and where the last ends.
  alignas(64) std::array<std::uint16_t, 2 * block_elements + 9> starts;
  alignas(64) std::array<Word, block_elements> old;
  alignas(64) std::array<Word, block_elements> now;
  alignas(64) std::array<std::byte, block_elements * sizeof(Word)> decoded;
  Stream unary;
  Stream binary;
};

/// A batch of what goes into one stream.
template <class Bits>
struct Fields {
  /// Joins `count` fields in pairs, unless a pair would be too wide to write at once.
  template <class Narrow>
  bool join_pairs(Fields<Narrow>& narrow, std::size_t count) {
    narrow.bits[count] = narrow.widths[count] = 0;
    Bits widest = 0;
    for (std::size_t at = 0; at < (count + 1) / 2; ++at) {
      const Bits low_width = narrow.widths[2 * at];
      bits[at] = narrow.bits[2 * at] | Bits{narrow.bits[2 * at + 1]} << low_width % 64;
      widest |= (widths[at] = low_width + narrow.widths[2 * at + 1]) + 7;
    }
    return widest < 64;
  }
  /// Writing a field takes several times as long as joining two in a vector.
  template <int rounds = 3>
  void write(std::size_t count, BitWriter& stream) {
    if constexpr (rounds > 0) {
      Fields<std::uint64_t> pairs;  // NOLINT(*-member-init)
      if (pairs.join_pairs(*this, count))
        return pairs.template write<rounds - 1>((count + 1) / 2, stream);
    }
    BitWriter in_registers = stream;
    for (std::size_t at = 0; at < count; ++at) {
      if (rounds < 3) {
        in_registers.put(bits[at], widths[at]);
      } else {
        in_registers.put_long(bits[at], widths[at]);
      }
    }
    stream = in_registers;
  }

  alignas(64) std::array<Bits, batch + 1> bits;
  alignas(64) std::array<Bits, batch + 1> widths;
};

struct CodeWriter {
  /// Writes `code_at(index)` for each index below `count`.
  template <class Word, class CodeAt>
  void write(std::size_t count, CodeAt code_at) {
    Fields<Word> ones;  // NOLINT(*-member-init)
    Fields<Word> rest;  // NOLINT(*-member-init)
    for (std::size_t first = 0; first < count; first += batch) {
      const std::size_t size = std::min(batch, count - first);
      for (std::size_t at = 0; at < size; ++at) {
        const Code<Word> code = code_at(first + at);
        ones.bits[at] = std::min(code.unary_length, 1U);
        ones.widths[at] = code.unary_length;
        rest.bits[at] = code.bits;
        rest.widths[at] = code.width;
      }
      ones.write(size, unary);
      rest.write(size, binary);
    }
  }

  BitWriter unary;
  BitWriter binary;
};

/// Whatever a block holds, this reads nothing outside its scratch memory.
struct CodeReader {
  /// Calls `take(index, value)` for each index below `count`, and says whether the streams had
  /// enough. A code has a unary part if `all_have_unary` or `has_unary(index)`.
  template <class Word, class OrderAt, class HasUnary, class Take>
  bool read(std::size_t count, bool all_have_unary, HasUnary has_unary, OrderAt order_at,
            Take take) {
    alignas(64) std::array<std::uint32_t, batch> lengths;  // NOLINT(*-member-init)
    alignas(64) std::array<std::uint32_t, batch> orders;   // NOLINT(*-member-init)
    alignas(64) std::array<std::uint32_t, batch> widths;   // NOLINT(*-member-init)
    alignas(64) std::array<Word, batch> bits;              // NOLINT(*-member-init)
    for (std::size_t first = 0; first < count; first += batch) {
      const std::size_t size = std::min(batch, count - first);
      std::uint32_t unary_codes = 0;
      for (std::size_t at = 0; at < size; ++at) {
        orders[at] = order_at(first + at);
        unary_codes += lengths[at] = has_unary(first + at) ? 1 : 0;
      }
      if (unary_codes > starts.size() - 1) return false;
      const std::uint16_t* next = starts.data();
      if (all_have_unary) {
        for (std::size_t at = 0; at < size; ++at)
          lengths[at] = static_cast<std::uint16_t>(next[at + 1] - next[at]);
      } else {
        for (std::size_t at = 0; at < size; ++at) {
          const std::uint16_t start = *next;
          lengths[at] = static_cast<std::uint16_t>(*(next += lengths[at]) - start);
        }
      }
      starts = starts.subspan(unary_codes);

      std::uint32_t total = 0;
      for (std::size_t at = 0; at < size; ++at)
        total += widths[at] = Code<Word>::width_of(lengths[at], orders[at]);
      if (position + total > binary_bits) return false;
      for (std::size_t at = 0, bit = position; at < size; bit += widths[at++])
        bits[at] = bits_at<Word>(binary, bit);
      position += total;
      for (std::size_t at = 0; at < size; ++at)
        take(first + at, Code<Word>{lengths[at], widths[at], bits[at]}.value(orders[at]));
    }
    return true;
  }

  /// Where the next unary code starts, and each after it, and where the last ends.
  std::span<const std::uint16_t> starts;
  const void* binary;
  std::size_t binary_bits;
  std::size_t position = 0;
};

/// For the `count` elements at the scratch's positions, whose old values it has.
template <class Word>
void write_gaps(ElementType type, Scratch<Word>& scratch, std::size_t count, BlockHeader& header,
                CodeWriter& writer) {
  std::uint16_t* class_at = scratch.starts.data();
  const StepRule<Word> rule(type, header);
  const BlockHeader floors = header;
  for (std::size_t at = 0; at < count; ++at)
    class_at[at] = floors.class_of(rule.exponent(scratch.old[at]));
  for (Members& members : scratch.masks.classes) members.index(scratch.masks.words);
  std::uint64_t counts = 0;  // 16 bits for each class, to keep them in a register.
  for (std::size_t at = 0; at < count; ++at) {
    const unsigned index = class_at[at];
    counts += std::uint64_t{1} << 16 * index;
    scratch.ranks[index][counts >> 16 * index & 0xffff] =
        scratch.masks.classes[index].rank_of(scratch.positions[at]);
  }
  for (unsigned index = 0; index < class_count; ++index) {
    const unsigned changed = header.changed[index] = counts >> 16 * index;
    const unsigned order = gap_order(scratch.masks.classes[index].count, changed);
    std::uint16_t* ranks = scratch.ranks[index].data();
    ranks[0] = -1;
    writer.write<std::uint32_t>(changed, [=](std::size_t at) {
      return Code<std::uint32_t>::of(static_cast<std::uint16_t>(ranks[at + 1] - ranks[at] - 1),
                                     order);
    });
  }
}

/// Marks the changed elements in the scratch's masks, and says whether all were there.
template <class Word>
bool read_gaps(Scratch<Word>& scratch, const BlockHeader& header, CodeReader& reader) {
  for (unsigned index = 0; index < class_count; ++index) {
    const unsigned changed = header.changed[index];
    if (changed == 0) continue;
    Members& members = scratch.masks.classes[index];
    members.index(scratch.masks.words);
    std::uint16_t* gaps = scratch.positions.data();
    const auto order = [order = gap_order(members.count, changed)](auto) { return order; };
    if (changed > members.count || !reader.read<std::uint32_t>(
                                       changed, true, [](auto) { return true; }, order,
                                       [gaps](auto at, std::uint32_t gap) { gaps[at] = gap; }))
      return false;
    for (unsigned at = 0, rank = 0; at < changed; ++at, ++rank) {
      if ((rank += gaps[at]) >= members.count) return false;
      members.mark(rank, scratch.masks.changed);
    }
  }
  return true;
}

template <class Word>
[[gnu::noinline, gnu::flatten]] void write_steps(ElementType type, const Word* old, const Word* now,
                                                 std::size_t count, BlockHeader& header,
                                                 CodeWriter& writer) {
  const StepRule<Word> unscaled(type, header);
  StepTally tally;
  for (std::size_t at = 0; at < count; ++at) unscaled.count(tally, old[at], now[at]);
  header.set_orders(tally);
  writer.write<Word>(count, [=, rule = StepRule<Word>(type, header)](std::size_t at) {
    return rule.code(old[at], now[at]);
  });
}

template <class Word>
[[gnu::noinline, gnu::flatten]] bool read_steps(ElementType type, const Word* old,
                                                Word* __restrict now, std::size_t count,
                                                const BlockHeader& header, CodeReader& reader) {
  const StepRule<Word> rule(type, header);
  return reader.read<Word>(
      count, header.unit == BlockHeader::no_unit, [=](auto at) { return rule.has_unary(old[at]); },
      [=](auto at) { return rule.order(old[at]); },
      [=](auto at, Word step) { now[at] = rule.apply(old[at], step); });
}

/// The elements that have steps, as Words: those at `positions`, or else the first `count`.
template <class Element, class Word>
const Word* select(const std::byte* values, const std::uint16_t* positions, std::size_t count,
                   Word* __restrict room) {
  const auto* elements = reinterpret_cast<const Element*>(values);
  if (positions != nullptr) {
    for (std::size_t at = 0; at < count; ++at) room[at] = elements[positions[at]];
  } else if constexpr (std::is_same_v<Element, Word>) {
    return elements;
  } else {
    std::copy_n(elements, count, room);
  }
  return room;
}

/// Returns the size of the block, or 0 if `out` has no room for it.
template <class Element, class Word = WordFor<Element>>
std::size_t encode_block(const StepJob& block, std::span<std::byte> out) {
  auto& scratch = Scratch<Word>::of_this_thread();
  BlockHeader header{};
  const StepRule<Word> rule(block.type, header);
  unsigned sum = 0;
  unsigned normal = 0;
  for (const Element value : std::span(reinterpret_cast<const Element*>(block.base),
                                       std::min(pivot_sample, block.elements()))) {
    sum += rule.exponent(value);
    normal += rule.exponent(value) != 0 ? 1 : 0;
  }
  header.set_pivot(sum, normal);
  scan_block<Element, true>(block, header, block.values, scratch.masks);

  if (std::size_t count = count_ones(scratch.masks.changed.data(), scratch.masks.words)) {
    CodeWriter writer{BitWriter(scratch.unary.data()), BitWriter(scratch.binary.data())};
    std::uint16_t* positions = nullptr;
    if (counts_as_dense(count, block.elements())) {
      count = block.elements();
    } else {
      positions = scratch.positions.data();
      list_changed(scratch.masks, count, positions);
    }
    const Word* old = select<Element>(block.base, positions, count, scratch.old.data());
    if (positions != nullptr) write_gaps(block.type, scratch, count, header, writer);
    write_steps(block.type, old,
                select<Element>(block.values, positions, count, scratch.now.data()), count, header,
                writer);
    writer.unary.put(1, 1);
    header.set_sizes(writer.unary.finish(), writer.binary.finish(), block.bytes);
  }

  const std::size_t bytes = 4 * header.block_words(block.bytes);
  if (bytes > out.size()) return 0;
  std::memcpy(out.data(), &header, std::min(bytes, sizeof header));
  if (header.is_stored()) {
    std::memset(out.data() + bytes - 4, 0, 4);
    std::memcpy(out.data() + 4, block.values, block.bytes);
  } else if (!header.is_unchanged()) {
    const std::size_t unary_bytes = std::size_t{4} * header.unary_words;
    std::memcpy(out.data() + sizeof header, scratch.unary.data(), unary_bytes);
    std::memcpy(out.data() + sizeof header + unary_bytes, scratch.binary.data(),
                bytes - sizeof header - unary_bytes);
  }
  return bytes;
}

/// Returns where the new values lie, or null if the block is damaged.
template <class Element, class Word = WordFor<Element>>
const std::byte* decode_block(const StepJob& block, const BlockHeader& header,
                              const std::byte* start) {
  if (header.is_stored()) return start + 4;
  if (header.is_unchanged()) return block.base;
  auto& scratch = Scratch<Word>::of_this_thread();
  const std::size_t unary_bytes = std::size_t{4} * header.unary_words;
  const std::size_t binary_bytes = std::size_t{4} * header.binary_words;
  scratch.unary[unary_bytes / 8] = 0;
  std::memcpy(scratch.unary.data(), start + sizeof header, unary_bytes);
  std::memcpy(scratch.binary.data(), start + sizeof header + unary_bytes, binary_bytes);
  const std::size_t ones = count_ones(scratch.unary.data(), ceil_div(unary_bytes, 8));
  if (ones == 0 || ones > 2 * block_elements + 1) return nullptr;
  list_ones(scratch.unary.data(), ceil_div(unary_bytes, 8), scratch.starts.data());
  CodeReader reader{{scratch.starts.data(), ones}, scratch.binary.data(), 8 * binary_bytes};

  std::size_t count = block.elements();
  std::uint16_t* positions = nullptr;
  if (!header.is_dense()) {
    scan_block<Element, false>(block, header, scratch.decoded.data(), scratch.masks);
    if (!read_gaps(scratch, header, reader)) return nullptr;
    count = header.gaps();
    positions = scratch.positions.data();
    list_changed(scratch.masks, count, positions);
  }
  const Word* now = scratch.now.data();
  if (!read_steps(block.type, select<Element>(block.base, positions, count, scratch.old.data()),
                  scratch.now.data(), count, header, reader))
    return nullptr;

  auto* decoded = reinterpret_cast<Element*>(scratch.decoded.data());
  if (positions != nullptr) {
    for (std::size_t at = 0; at < count; ++at) decoded[positions[at]] = now[at];
  } else if constexpr (std::is_same_v<Element, Word>) {
    return reinterpret_cast<const std::byte*>(now);
  } else {
    std::copy_n(now, count, decoded);
  }
  return scratch.decoded.data();
}

std::size_t encode_any_block(const StepJob& block, std::span<std::byte> out) {
  return with_width(block.type,
                    [&](auto zero) { return encode_block<decltype(zero)>(block, out); });
}

const std::byte* decode_any_block(const StepJob& block, const BlockHeader& header,
                                  const std::byte* start) {
  return with_width(block.type,
                    [&](auto zero) { return decode_block<decltype(zero)>(block, header, start); });
}

}  // namespace repliq::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace repliq::detail {

HWY_EXPORT(encode_any_block);
HWY_EXPORT(decode_any_block);

CodingResult encode_steps_on_host(const StepJob& job, std::span<std::byte> out) {
  CodingResult result{};
  for (std::size_t index = 0; index < job.blocks(); ++index) {
    const StepJob block = job.block(index);
    const std::size_t bytes =
        HWY_DYNAMIC_DISPATCH(encode_any_block)(block, out.subspan(result.bytes));
    if (bytes == 0) return {};
    result.bytes += bytes;
    result.digest +=
        copy_and_digest(nullptr, {block.values, block.bytes}, index * job.block_bytes());
  }
  return result;
}

std::optional<std::uint64_t> decode_steps_on_host(const StepJob& job,
                                                  std::span<const std::byte> delta) {
  std::uint64_t digest = 0;
  bool sound = true;
  const auto decode = [&](std::size_t index, std::size_t offset, const BlockHeader& header) {
    const StepJob block = job.block(index);
    const std::byte* values =
        HWY_DYNAMIC_DISPATCH(decode_any_block)(block, header, delta.data() + offset);
    sound &= values != nullptr;
    if (sound)
      digest += copy_and_digest(block.values, {values, block.bytes}, index * job.block_bytes());
  };
  if (!for_each_block(job, delta.data(), delta.size(), decode) || !sound) return std::nullopt;
  return digest;
}

}  // namespace repliq::detail
#endif
