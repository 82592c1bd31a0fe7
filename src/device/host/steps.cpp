#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "device/host/kernels.hpp"

// Highway compiles this file once for each instruction set. Those before AVX2 cannot shift each
// lane by its own count, and would gain nothing over the portable code.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/host/steps.cpp"
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4)
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "device/host/step_codes-inl.hpp"
#include "device/host/step_masks-inl.hpp"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace repliq::detail::HWY_NAMESPACE {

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
  /// The same, as Masks::rank_of takes them.
  alignas(64) std::array<std::uint32_t, block_elements> places;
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

/// For the `count` elements at the scratch's positions, whose old values it has.
template <class Word>
void write_gaps(ElementType type, Scratch<Word>& scratch, std::size_t count, BlockHeader& header,
                CodeWriter& writer) {
  std::array<unsigned, class_count> members{};
  for (unsigned index = 0; index < class_count; ++index)
    members[index] = scratch.masks.count_members(index);
  const StepRule<Word> rule(type, header);
  const BlockHeader floors = header;
  for (std::size_t at = 0; at < count; ++at) {
    scratch.places[at] =
        floors.class_of(rule.exponent(scratch.old[at])) * block_elements + scratch.positions[at];
  }
  std::array<std::uint16_t*, class_count> ends{};
  for (unsigned index = 0; index < class_count; ++index) ends[index] = &scratch.ranks[index][1];
#pragma GCC unroll 4
  for (const std::uint32_t place : std::span(scratch.places).first(count))
    *ends[place / block_elements]++ = scratch.masks.rank_of(place);
  for (unsigned index = 0; index < class_count; ++index) {
    const unsigned changed = header.changed[index] = ends[index] - &scratch.ranks[index][1];
    const unsigned order = gap_order(members[index], changed);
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
    const unsigned members = scratch.masks.count_members(index);
    std::uint16_t* gaps = scratch.positions.data();
    const auto order = [order = gap_order(members, changed)](auto) { return order; };
    if (changed > members || !reader.read<std::uint32_t>(
                                 changed, true, [](auto) { return true; }, order,
                                 [gaps](auto at, std::uint32_t gap) { gaps[at] = gap; }))
      return false;
    unsigned passed = 0;
#pragma GCC unroll 4
    for (std::uint16_t& gap : std::span(gaps, changed)) gap = (passed += gap + 1) - 1;
    if (passed > members) return false;
    scratch.masks.mark(index, {gaps, changed});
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
#pragma GCC unroll 4
    for (std::size_t at = 0; at < count; ++at) room[at] = elements[positions[at]];
  } else if constexpr (std::is_same_v<Element, Word>) {
    return elements;
  } else {
    std::copy_n(elements, count, room);
  }
  return room;
}

/// For the block at `offset` of its chunk. The size is 0 if `out` has no room for it.
template <class Element, class Word = WordFor<Element>>
CodingResult encode_block(const StepJob& block, std::size_t offset, std::span<std::byte> out) {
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
  std::uint64_t digest =
      scan_block<Element, true>(block, header, {block.values, offset, nullptr}, scratch.masks);
  if (block.elements() < block_elements)
    digest = copy_and_digest(nullptr, {block.values, block.bytes}, offset);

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
  if (bytes > out.size()) return {};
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
  return {bytes, digest};
}

/// Decodes the blocks of one chunk in turn. Each is built in the cache, and is written out and
/// digested while the base of the next is read.
template <class Element, class Word = WordFor<Element>>
class ChunkDecoder {
 public:
  explicit ChunkDecoder(const StepJob& job) : job_(job) {}

  /// Says whether the block seems sound.
  bool decode(std::size_t index, const BlockHeader& header, const std::byte* start) {
    const StepJob block = job_.block(index);
    const bool has_streams = !header.is_stored() && !header.is_unchanged();
    if (!has_streams || header.is_dense() || block.elements() < block_elements) flush();
    if (!has_streams) return write(index, header.is_stored() ? start + 4 : block.base);
    std::optional<CodeReader> reader = open_streams(header, start + sizeof header);
    if (!reader) return false;

    std::size_t count = block.elements();
    std::uint16_t* positions = nullptr;
    if (!header.is_dense()) {
      const StepJob last = job_.block(waiting_.value_or(0));
      const std::uint64_t digest = scan_block<Element, false>(
          block, header,
          {scratch_.decoded.data(), static_cast<std::size_t>(last.values - job_.values),
           waiting_ ? last.values : nullptr},
          scratch_.masks);
      if (std::exchange(waiting_, std::nullopt)) digest_ += digest;
      if (!read_gaps(scratch_, header, *reader)) return false;
      count = header.gaps();
      positions = scratch_.positions.data();
      list_changed(scratch_.masks, count, positions);
    }
    const Word* now = scratch_.now.data();
    if (!read_steps(block.type, select<Element>(block.base, positions, count, scratch_.old.data()),
                    scratch_.now.data(), count, header, *reader))
      return false;

    auto* decoded = reinterpret_cast<Element*>(scratch_.decoded.data());
    if (positions != nullptr) {
#pragma GCC unroll 4
      for (std::size_t at = 0; at < count; ++at) decoded[positions[at]] = now[at];
    } else if constexpr (std::is_same_v<Element, Word>) {
      return write(index, reinterpret_cast<const std::byte*>(now));
    } else {
      std::copy_n(now, count, decoded);
    }
    waiting_ = index;
    return true;
  }

  /// Returns the digest of all that it has written.
  std::uint64_t finish() {
    flush();
    hwy::FlushStream();
    return digest_;
  }

 private:
  std::optional<CodeReader> open_streams(const BlockHeader& header, const std::byte* streams) {
    const std::size_t unary_bytes = std::size_t{4} * header.unary_words;
    const std::size_t binary_bytes = std::size_t{4} * header.binary_words;
    scratch_.unary[unary_bytes / 8] = 0;
    std::memcpy(scratch_.unary.data(), streams, unary_bytes);
    std::memcpy(scratch_.binary.data(), streams + unary_bytes, binary_bytes);
    const std::size_t ones = count_ones(scratch_.unary.data(), ceil_div(unary_bytes, 8));
    if (ones == 0 || ones > 2 * block_elements + 1) return std::nullopt;
    list_ones(scratch_.unary.data(), ceil_div(unary_bytes, 8), scratch_.starts.data());
    return CodeReader{{scratch_.starts.data(), ones}, scratch_.binary.data(), 8 * binary_bytes};
  }
  bool write(std::size_t index, const std::byte* values) {
    const StepJob block = job_.block(index);
    digest_ += copy_and_digest(block.values, {values, block.bytes}, index * job_.block_bytes());
    return true;
  }
  void flush() {
    if (const auto index = std::exchange(waiting_, std::nullopt))
      write(*index, scratch_.decoded.data());
  }

  const StepJob job_;
  Scratch<Word>& scratch_ = Scratch<Word>::of_this_thread();
  /// The block that lies in the scratch, and has yet to be written.
  std::optional<std::size_t> waiting_;
  std::uint64_t digest_ = 0;
};

CodingResult encode_blocks(const StepJob& job, std::span<std::byte> out) {
  return with_width(job.type, [&](auto zero) {
    CodingResult all{};
    for (std::size_t index = 0; index < job.blocks(); ++index) {
      const CodingResult one = encode_block<decltype(zero)>(
          job.block(index), index * job.block_bytes(), out.subspan(all.bytes));
      if (one.bytes == 0) return one;
      all = {all.bytes + one.bytes, all.digest + one.digest};
    }
    return all;
  });
}

std::optional<std::uint64_t> decode_blocks(const StepJob& job, std::span<const std::byte> delta) {
  return with_width(job.type, [&](auto zero) {
    ChunkDecoder<decltype(zero)> decoder(job);
    bool sound = true;
    const auto decode = [&](std::size_t index, std::size_t offset, const BlockHeader& header) {
      sound = sound && decoder.decode(index, header, delta.data() + offset);
    };
    const bool fits = for_each_block(job, delta.data(), delta.size(), decode);
    const std::uint64_t digest = decoder.finish();
    return fits && sound ? std::optional(digest) : std::nullopt;
  });
}

}  // namespace repliq::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace repliq::detail {

HWY_EXPORT(encode_blocks);
HWY_EXPORT(decode_blocks);

CodingResult encode_steps_on_host(const StepJob& job, std::span<std::byte> out) {
  return HWY_DYNAMIC_DISPATCH(encode_blocks)(job, out);
}

std::optional<std::uint64_t> decode_steps_on_host(const StepJob& job,
                                                  std::span<const std::byte> delta) {
  return HWY_DYNAMIC_DISPATCH(decode_blocks)(job, delta);
}

}  // namespace repliq::detail
#endif
