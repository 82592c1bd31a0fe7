#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/byte_layout.hpp"
#include "core/combination.hpp"
#include "core/conversion.hpp"
#include "core/function_ref.hpp"
#include "core/step_format.hpp"

// The host's inner loops. They pick their vector instructions at run time.
namespace repliq::detail {

/// Like memcpy, but a large copy goes around the cache, which saves reading the target first.
void copy_bytes(std::byte* target, std::span<const std::byte> source);
/// The same for a piece of a large copy, which goes past the cache even though it is small.
void stream_bytes(std::byte* target, std::span<const std::byte> source);

/// Packs a strided array into `target`, in row-major order.
void gather_bytes(std::byte* target, const std::byte* source, const ByteLayout& layout);
/// The reverse.
void scatter_bytes(std::byte* target, const ByteLayout& layout, const std::byte* source);
/// For the `bytes` of a strided array's values that come after its `first`: calls `visit` with the
/// offset and the size of each run, in order.
void for_each_run_in(const ByteLayout& layout, std::size_t first, std::size_t bytes,
                     FunctionRef<void(std::int64_t, std::size_t)> visit);
/// Repeats the bytes of `pattern` over each run of a strided array.
void fill_bytes(std::byte* target, const ByteLayout& layout, std::uint64_t pattern);

void convert_on_host(const Conversion& job);
/// Its bound must not be Bound::finite.
void combine_on_host(const Combination& job);

std::uint64_t digest_bytes(std::span<const std::byte> bytes);
/// Both in one pass. `target` is null, or aligned to 256 bytes. For bytes at `offset` of a longer
/// run, a multiple of 8, it returns their share of that run's digest.
std::uint64_t copy_and_digest(std::byte* target, std::span<const std::byte> source,
                              std::size_t offset = 0);
/// A hash that is as fast as reading, and so unlike the digest cannot be split over GPU threads.
std::uint64_t checksum_bytes(std::span<const std::byte> bytes);

/// What Backend::encode_steps and decode_steps do on a GPU. The base must be apart from the values.
CodingResult encode_steps_on_host(const StepJob& job, std::span<std::byte> out);
std::optional<std::uint64_t> decode_steps_on_host(const StepJob& job,
                                                  std::span<const std::byte> delta);

/// Writes the first byte of every element to `planes`, then the second of each, and so on. The sign
/// of a float goes below its mantissa first, so that its exponent starts at the top of a byte.
void split_planes(ElementType type, std::span<const std::byte> values, std::byte* planes);
/// The reverse.
void merge_planes(ElementType type, std::span<const std::byte> planes, std::byte* values);

}  // namespace repliq::detail
