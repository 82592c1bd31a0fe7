#include "codec/planes.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <memory>

#include <zstd.h>

#include "codec/sample.hpp"
#include "core/units.hpp"
#include "device/host/kernels.hpp"

// The values are cut into segments. Each plane of a segment is a 32-bit size and then a zstd frame,
// or the plane itself if that is its size.
namespace repliq::detail {
namespace {

/// A plane then fills one block of zstd's, which has one Huffman table.
constexpr std::size_t segment_elements = 128 * kib;
using PlaneSize = std::uint32_t;

struct PlaneScratch {
  static PlaneScratch& of_this_thread() {
    thread_local const auto scratch = std::make_unique_for_overwrite<PlaneScratch>();
    return *scratch;
  }

  std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> encoder{ZSTD_createCCtx(), ZSTD_freeCCtx};
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> decoder{ZSTD_createDCtx(), ZSTD_freeDCtx};
  alignas(64) std::array<std::byte, 8 * segment_elements> planes;
  alignas(64) std::array<std::byte, 8 * segment_elements> values;
};

/// For each plane, the share of its size that it would keep, or 1 if that is nearly all.
std::array<double, 8> estimate_each_plane(ElementType type, ConstBytes values) {
  const Sample sample(values);
  std::array<std::byte, Sample::most_bytes> planes{};
  split_planes(type, sample.bytes(), planes.data());
  const std::size_t count = sample.bytes().size() / type.bytes;
  std::array<double, 8> shares{};
  for (std::size_t plane = 0; plane < type.bytes; ++plane) {
    std::array<unsigned, 256> seen{};
    for (const std::byte symbol : std::span(planes).subspan(plane * count, count))
      ++seen[static_cast<std::size_t>(symbol)];
    double bits = 0;
    // A sample understates entropy by about 0.72 bits for each symbol that it has.
    for (const unsigned times : seen)
      bits += times > 0 ? times * std::log2(static_cast<double>(count) / times) + 0.72 : 0;
    const double share = bits / (8.0 * static_cast<double>(count));
    shares[plane] = share < 0.95 ? share : 1;
  }
  return shares;
}

/// Returns the plane's size in `out`, or 0 if it does not fit.
std::size_t encode_plane(ZSTD_CCtx* encoder, ConstBytes plane, bool shrinks, Bytes out) {
  if (shrinks && encoder != nullptr) {
    const std::size_t bytes = ZSTD_compress2(
        encoder, out.data(), std::min(out.size(), plane.size() - 1), plane.data(), plane.size());
    if (ZSTD_isError(bytes) == 0) return bytes;
  }
  if (plane.size() > out.size()) return 0;
  std::memcpy(out.data(), plane.data(), plane.size());
  return plane.size();
}

}  // namespace

double estimate_planes(ElementType type, ConstBytes values) {
  double sum = 0;
  for (const double share : estimate_each_plane(type, values)) sum += share;
  return sum / type.bytes;
}

CodingResult encode_planes(ElementType type, ConstBytes values, Bytes out) {
  PlaneScratch& scratch = PlaneScratch::of_this_thread();
  if (ZSTD_CCtx* encoder = scratch.encoder.get()) {
    // Weights have no repeats worth finding, and chance ones spoil the Huffman code. So the search
    // is cut down to what still finds runs.
    ZSTD_CCtx_setParameter(encoder, ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(encoder, ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(encoder, ZSTD_c_hashLog, 6);
  }
  const std::array<double, 8> shares = estimate_each_plane(type, values);
  CodingResult result{};
  for (std::size_t at = 0; at < values.size(); at += segment_elements * type.bytes) {
    const ConstBytes segment =
        values.subspan(at, std::min(segment_elements * type.bytes, values.size() - at));
    const std::size_t count = segment.size() / type.bytes;
    result.digest += copy_and_digest(nullptr, segment, at);
    split_planes(type, segment, scratch.planes.data());
    for (std::size_t plane = 0; plane < type.bytes; ++plane) {
      if (out.size() - result.bytes < sizeof(PlaneSize)) return {};
      const auto bytes = static_cast<PlaneSize>(encode_plane(
          scratch.encoder.get(), std::span(scratch.planes).subspan(plane * count, count),
          shares[plane] < 1, out.subspan(result.bytes + sizeof(PlaneSize))));
      if (bytes == 0) return {};
      std::memcpy(out.data() + result.bytes, &bytes, sizeof bytes);
      result.bytes += sizeof bytes + bytes;
    }
  }
  return result;
}

std::optional<std::uint64_t> decode_planes(ElementType type, ConstBytes code, Bytes values) {
  PlaneScratch& scratch = PlaneScratch::of_this_thread();
  if (!scratch.decoder) return std::nullopt;
  std::uint64_t digest = 0;
  for (std::size_t at = 0; at < values.size(); at += segment_elements * type.bytes) {
    const std::size_t segment_bytes = std::min(segment_elements * type.bytes, values.size() - at);
    const std::size_t count = segment_bytes / type.bytes;
    for (std::size_t plane = 0; plane < type.bytes; ++plane) {
      PlaneSize bytes = 0;
      if (code.size() < sizeof bytes) return std::nullopt;
      std::memcpy(&bytes, code.data(), sizeof bytes);
      code = code.subspan(sizeof bytes);
      if (bytes > code.size()) return std::nullopt;
      std::byte* const target = scratch.planes.data() + plane * count;
      if (bytes == count) {
        std::memcpy(target, code.data(), count);
      } else if (ZSTD_decompressDCtx(scratch.decoder.get(), target, count, code.data(), bytes) !=
                 count) {
        return std::nullopt;
      }
      code = code.subspan(bytes);
    }
    merge_planes(type, std::span(scratch.planes).first(segment_bytes), scratch.values.data());
    digest +=
        copy_and_digest(values.data() + at, std::span(scratch.values).first(segment_bytes), at);
  }
  return code.empty() ? std::optional(digest) : std::nullopt;
}

}  // namespace repliq::detail
