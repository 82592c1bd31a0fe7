#pragma once

#include <cstdint>
#include <optional>

#include "device/backend.hpp"

// The coding of values that have no base. The bytes at one place of every element make a plane, and
// zstd codes those that are not noise, which for weights is the plane of their exponents.
namespace repliq::detail {

/// The share of their size that the values would keep, judged by a sample.
double estimate_planes(ElementType type, ConstBytes values);

CodingResult encode_planes(ElementType type, ConstBytes values, Bytes out);
/// Returns the digest of what it wrote, unless it found the code damaged. `values` is aligned to
/// 256 bytes.
std::optional<std::uint64_t> decode_planes(ElementType type, ConstBytes code, Bytes values);

}  // namespace repliq::detail
