// Lists of codes into a block's two streams and out of them, for steps.cpp. Highway compiles this
// file once for each instruction set, and so its guard is a toggle.
#if defined(REPLIQ_STEP_CODES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef REPLIQ_STEP_CODES_INL
#undef REPLIQ_STEP_CODES_INL
#else
#define REPLIQ_STEP_CODES_INL
#endif

#include <algorithm>
#include <array>
#include <span>

#include <hwy/highway.h>

#include "core/step_format.hpp"
#include "device/host/bit_streams.hpp"

HWY_BEFORE_NAMESPACE();
namespace repliq::detail::HWY_NAMESPACE {

/// Codes are made and taken apart in vectors, and packed one by one. This many stay in the
/// first-level cache in between.
inline constexpr std::size_t batch = 512;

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
        std::array<std::uint16_t, batch + 1> bounds;  // NOLINT(*-member-init)
        bounds[0] = *next;
#pragma GCC unroll 4
        for (std::size_t at = 0; at < size; ++at) bounds[at + 1] = *(next += lengths[at]);
        for (std::size_t at = 0; at < size; ++at)
          lengths[at] = static_cast<std::uint16_t>(bounds[at + 1] - bounds[at]);
      }
      starts = starts.subspan(unary_codes);

      std::uint32_t total = 0;
      for (std::size_t at = 0; at < size; ++at)
        total += widths[at] = Code<Word>::width_of(lengths[at], orders[at]);
      if (position + total > binary_bits) return false;
#pragma GCC unroll 4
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

}  // namespace repliq::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
