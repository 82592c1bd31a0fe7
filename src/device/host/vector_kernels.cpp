#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "core/digest.hpp"
#include "core/units.hpp"
#include "device/host/kernels.hpp"

// Highway compiles this file once for each instruction set.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/host/vector_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/cache_control.h>
#include <hwy/highway.h>
#include "device/host/digest-inl.hpp"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace repliq::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// In bytes. The processor's own prefetching stops at the end of each page.
constexpr std::size_t prefetch_lead = 2048;

/// `target` is aligned to 256 bytes, and `bytes` is a multiple of that.
void stream_copy(std::byte* target, const std::byte* source, std::size_t bytes) {
  const hn::ScalableTag<std::uint8_t> lanes;
  auto* to = reinterpret_cast<std::uint8_t*>(target);
  const auto* from = reinterpret_cast<const std::uint8_t*>(source);
  for (std::size_t i = 0; i < bytes; i += hn::Lanes(lanes)) {
    hn::Stream(hn::LoadU(lanes, from + i), lanes, to + i);
  }
  hwy::FlushStream();
}

/// digest_term, a vector at a time, over a multiple of 32 words. Streams them to `copy`, if given.
std::uint64_t digest_words(const std::byte* data, std::size_t words, std::size_t first_word,
                           std::byte* copy) {
  const hn::ScalableTag<std::uint8_t> lanes;
  const auto* from = reinterpret_cast<const std::uint8_t*>(data);
  const std::uint64_t digest = digest_vectors(lanes, first_word, [&](auto add) HWY_ATTR {
    for (std::size_t at = 0; at < 8 * words; at += hn::Lanes(lanes)) {
      __builtin_prefetch(from + at + prefetch_lead);
      const auto loaded = hn::LoadU(lanes, from + at);
      if (copy != nullptr) hn::Stream(loaded, lanes, reinterpret_cast<std::uint8_t*>(copy) + at);
      add(loaded);
    }
  });
  if (copy != nullptr) hwy::FlushStream();
  return digest;
}

/// Stirs a multiple of 256 bytes into 64 running values, and digests those. A round is a bijection
/// of its value and of its input, so no single change is lost.
///
/// It reads the four quarters side by side, a cache line of each. The processor then prefetches
/// four streams, and one core gets much more from memory than it does with one.
std::uint64_t stir(const std::byte* data, std::size_t bytes) {
  std::array<std::array<std::uint32_t, 16>, 4> states{};
  const std::size_t quarter = bytes / states.size();
  for (std::size_t offset = 0; offset < quarter; offset += sizeof states[0]) {
#pragma GCC unroll 4
    for (std::size_t stream = 0; stream < states.size(); ++stream) {
      const std::byte* line = data + stream * quarter + offset;
      for (std::size_t at = 0; at < states[0].size(); ++at) {
        std::uint32_t word = 0;
        std::memcpy(&word, line + at * sizeof word, sizeof word);
        std::uint32_t& value = states[stream][at];
        value = std::rotl(value + word * (digest_factor_a + 1), 15) * (digest_factor_b + 1);
      }
    }
  }
  return digest_bytes(std::as_bytes(std::span(states)));
}

void split_elements(ElementType type, const std::byte* values, std::size_t bytes,
                    std::byte* planes) {
  with_width(type, [&]<class Element>(Element) {
    const auto* __restrict from = reinterpret_cast<const Element*>(values);
    auto* __restrict to = reinterpret_cast<std::uint8_t*>(planes);
    const std::size_t count = bytes / sizeof(Element);
    const bool is_float = type.exponent_bits > 0;
    for (std::size_t plane = 0; plane < sizeof(Element); ++plane) {
      for (std::size_t at = 0; at < count; ++at)
        to[plane * count + at] = (is_float ? std::rotl(from[at], 1) : from[at]) >> 8 * plane;
    }
  });
}

void merge_elements(ElementType type, const std::byte* planes, std::size_t bytes,
                    std::byte* values) {
  with_width(type, [&]<class Element>(Element) {
    const auto* __restrict from = reinterpret_cast<const std::uint8_t*>(planes);
    auto* __restrict to = reinterpret_cast<Element*>(values);
    const std::size_t count = bytes / sizeof(Element);
    const bool is_float = type.exponent_bits > 0;
    for (std::size_t at = 0; at < count; ++at) {
      Element value = 0;
      for (std::size_t plane = 0; plane < sizeof(Element); ++plane)
        value |= static_cast<Element>(from[plane * count + at]) << 8 * plane;
      to[at] = is_float ? std::rotr(value, 1) : value;
    }
  });
}

template <class Short>
void narrow_to(const Conversion& job) {
  const auto* __restrict from = reinterpret_cast<const float*>(job.source);
  auto* __restrict to = reinterpret_cast<std::uint16_t*>(job.target);
  const std::int64_t count = job.count;
  for (std::int64_t at = 0; at < count; ++at) to[at] = narrow<Short>(from[at]).bits;
}

/// From F32 to F16 or BF16.
[[gnu::flatten]] void narrow_floats(const Conversion& job) {
  job.target_dtype == DType::f16 ? narrow_to<Half>(job) : narrow_to<BFloat>(job);
}

/// combine_lanes with Bound::sources, for 256 bytes of floats or doubles. Left to itself, the
/// compiler keeps the sums and their bounds in memory, and takes half as long again. These are the
/// compiler's own vectors, since Highway's cannot form arrays on every instruction set.
template <class T>
void combine_within_sources(const Combination job, std::size_t offset) {
  constexpr std::size_t width = std::clamp<std::size_t>(HWY_MAX_BYTES, 16, 64);
  using Vector [[gnu::vector_size(width)]] = T;
  struct Column {
    Vector sum;
    Vector least;
    Vector most;
  };
  for (std::size_t at = offset; at < offset + 256; at += 4 * width) {
    std::array<Column, 4> columns;  // NOLINT(*-member-init)
    for (std::size_t index = 0; index < columns.size(); ++index) {
      Vector value;
      std::memcpy(&value, job.sources[0] + at + index * width, width);
      columns[index] = {static_cast<T>(job.weights[0]) * value, value, value};
    }
    for (int source = 1; source < job.source_count; ++source) {
      const std::byte* values = job.sources[source] + at;
      for (auto& [sum, least, most] : columns) {
        Vector value;
        std::memcpy(&value, std::exchange(values, values + width), width);
        sum += static_cast<T>(job.weights[source]) * value;
        least = least < value ? least : value;
        most = most > value ? most : value;
      }
    }
    for (auto& [sum, least, most] : columns) {
      sum = least > sum ? least : sum;
      sum = most < sum ? most : sum;
    }
    for (std::byte* target : std::span(job.targets, job.target_count)) {
      for (std::size_t index = 0; index < columns.size(); ++index) {
        const Vector sum = columns[index].sum;
        std::memcpy(target + at + index * width, &sum, width);
      }
    }
  }
}

/// The compiler vectorizes the GPU's code for each instruction set. Highway's own conversions to
/// halves do not round to nearest on all of them.
[[gnu::flatten]] void combine_elements(const Combination& job) {
  with_types(job, [&]<class Source, class Target, bool bounded>(Source, Target,
                                                                std::bool_constant<bounded>) {
    constexpr int lanes = 256 / sizeof(Source);
    std::int64_t at = 0;
    for (; at + lanes <= job.count; at += lanes) {
      for (const std::byte* source : std::span(job.sources, job.source_count)) {
        for (std::size_t line = 0; line < 256; line += 64)
          __builtin_prefetch(source + at * sizeof(Source) + prefetch_lead + line, 1);
      }
      if constexpr (bounded && std::is_same_v<Source, Target> && std::is_floating_point_v<Source>) {
        combine_within_sources<Source>(job, at * sizeof(Source));
      } else {
        combine_lanes<Source, Target, lanes, bounded>(job, at);
      }
    }
    for (; at < job.count; ++at) combine_lanes<Source, Target, 1, bounded>(job, at);
  });
}

}  // namespace repliq::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace repliq::detail {

HWY_EXPORT(stream_copy);
HWY_EXPORT(digest_words);
HWY_EXPORT(stir);
HWY_EXPORT(split_elements);
HWY_EXPORT(merge_elements);
HWY_EXPORT(narrow_floats);
HWY_EXPORT(combine_elements);

constexpr std::size_t widest_vector = 256;

void copy_bytes(std::byte* target, std::span<const std::byte> source) {
  if (source.size() >= mib) return stream_bytes(target, source);
  if (!source.empty()) std::memcpy(target, source.data(), source.size());
}

void stream_bytes(std::byte* target, std::span<const std::byte> source) {
  if (source.size() < 4 * kib) return copy_bytes(target, source);
  const auto address = reinterpret_cast<std::uintptr_t>(target);
  const std::size_t head = round_up(address, widest_vector) - address;
  const std::size_t tail = source.size() - (source.size() - head) % widest_vector;
  std::memcpy(target, source.data(), head);
  HWY_DYNAMIC_DISPATCH(stream_copy)(target + head, source.data() + head, tail - head);
  std::memcpy(target + tail, source.data() + tail, source.size() - tail);
}

void split_planes(ElementType type, std::span<const std::byte> values, std::byte* planes) {
  HWY_DYNAMIC_DISPATCH(split_elements)(type, values.data(), values.size(), planes);
}

void merge_planes(ElementType type, std::span<const std::byte> planes, std::byte* values) {
  HWY_DYNAMIC_DISPATCH(merge_elements)(type, planes.data(), planes.size(), values);
}

void convert_on_host(const Conversion& job) {
  const bool narrows = job.source_dtype == DType::f32 &&
                       (job.target_dtype == DType::f16 || job.target_dtype == DType::bf16);
  narrows ? HWY_DYNAMIC_DISPATCH(narrow_floats)(job) : convert_elements(job, 0, 1);
}

void combine_on_host(const Combination& job) { HWY_DYNAMIC_DISPATCH(combine_elements)(job); }

std::uint64_t digest_bytes(std::span<const std::byte> bytes) {
  return copy_and_digest(nullptr, bytes);
}

std::uint64_t checksum_bytes(std::span<const std::byte> bytes) {
  const std::size_t whole_rows = bytes.size() - bytes.size() % widest_vector;
  return HWY_DYNAMIC_DISPATCH(stir)(bytes.data(), whole_rows) +
         digest_bytes(bytes.subspan(whole_rows));
}

std::uint64_t copy_and_digest(std::byte* target, std::span<const std::byte> source,
                              std::size_t offset) {
  const std::size_t vector_bytes = source.size() - source.size() % widest_vector;
  std::uint64_t sum =
      HWY_DYNAMIC_DISPATCH(digest_words)(source.data(), vector_bytes / 8, offset / 8, target);
  for (std::size_t at = vector_bytes; at < source.size(); at += 8) {
    const std::size_t left = std::min<std::size_t>(8, source.size() - at);
    sum += digest_term(padded_word(source.data() + at, left), (offset + at) / 8);
  }
  if (target != nullptr) std::ranges::copy(source.subspan(vector_bytes), target + vector_bytes);
  return sum;
}

}  // namespace repliq::detail
#endif
