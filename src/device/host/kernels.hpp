#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/byte_layout.hpp"
#include "core/combination.hpp"
#include "core/delta_format.hpp"

// The host's inner loops. They pick their vector instructions at run time.
namespace repliq::detail {

/// Like memcpy, but a large copy goes around the cache, which saves reading the target first.
void copy_bytes(std::byte* target, std::span<const std::byte> source);

/// Packs a strided array into `target`, in row-major order.
void gather_bytes(std::byte* target, const std::byte* source, const ByteLayout& layout);
/// The reverse.
void scatter_bytes(std::byte* target, const ByteLayout& layout, const std::byte* source);
/// Repeats the bytes of `pattern` over each run of a strided array.
void fill_bytes(std::byte* target, const ByteLayout& layout, std::uint64_t pattern);

/// Its bound must not be Bound::finite.
void combine_on_host(const Combination& job);

std::uint64_t digest_bytes(std::span<const std::byte> bytes);
/// Both in one pass. `target` is aligned to 256 bytes.
std::uint64_t copy_and_digest(std::byte* target, std::span<const std::byte> source);

/// Sets a bit for each of `bytes` that differs, and clears the rest of `bits`.
void compare_bytes(const std::byte* a, const std::byte* b, std::size_t bytes,
                   std::span<std::uint64_t> bits);
/// As Backend::find_delta and apply_delta.
std::size_t find_delta_bytes(const std::byte* now, const std::byte* base, DeltaShape shape,
                             std::span<std::byte> out);
void apply_delta_bytes(std::byte* target, const std::byte* base, DeltaShape shape,
                       std::span<const std::byte> delta);

}  // namespace repliq::detail
