#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/elements.hpp"

// Weighted sums of floats, for the host and for GPUs. They have no branch, so that they vectorize.
namespace repliq::detail {

/// Every target gets the weighted sum of the sources, and may be one of them.
struct Combination {
  /// f64, f32, f16 or bf16. They are the same, or one is f32 and the other narrower.
  DType source_dtype;
  DType target_dtype;
  std::int64_t count;
  int source_count;
  int target_count;
  const std::byte* const* sources;
  const double* weights;
  std::byte* const* targets;
};

constexpr bool can_combine(DType dtype) {
  return dtype == DType::f64 || dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}
/// The one in which sums of `dtype` are kept.
constexpr DType sum_dtype(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

inline constexpr std::uint32_t float_infinity = 0x7f800000;
/// The difference between the exponent biases of f32 and f16, in place.
inline constexpr std::uint32_t half_rebias = (127 - 15) << 23;

template <class T>
REPLIQ_HOST_DEVICE auto widen(T value) {
  if constexpr (std::is_same_v<T, BFloat>) {
    return same_bits<float>(std::uint32_t{value.bits} << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    const std::int32_t magnitude = value.bits & 0x7fff;
    const auto tiny = same_bits<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const std::uint32_t normal = (magnitude << 13) + (magnitude < 0x7c00 ? 1 : 2) * half_rebias;
    return same_bits<float>((magnitude < 0x400 ? tiny : normal) | (value.bits & 0x8000U) << 16);
  } else {
    return value;
  }
}

/// Rounds to nearest, ties to even.
template <class T, class Sum>
REPLIQ_HOST_DEVICE T narrow(Sum sum) {
  if constexpr (std::is_class_v<T>) {
    const auto bits = same_bits<std::uint32_t>(sum);
    const std::uint32_t magnitude = bits & 0x7fffffff;
    std::uint32_t rounded = (magnitude + 0x7fff + (magnitude >> 16 & 1)) >> 16;
    if constexpr (std::is_same_v<T, Half>) {
      // In the sum with 0.5, the last place is that of a subnormal half.
      const std::uint32_t tiny =
          same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) & 0x7ff;
      const std::uint32_t normal = (magnitude - half_rebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
      rounded = magnitude < half_rebias + (1 << 23) ? tiny : normal < 0x7c00 ? normal : 0x7c00;
    }
    return T::of((magnitude > float_infinity ? 0x7fff : rounded) | (bits >> 16 & 0x8000));
  } else {
    return sum;
  }
}

/// Does the `lanes` elements from `first` on.
template <class Source, class Target, int lanes>
REPLIQ_HOST_DEVICE void combine_lanes(const Combination& job, std::int64_t first) {
  using Sum = decltype(widen(Source{}));
  Sum sums[lanes];                     // NOLINT(modernize-avoid-c-arrays)
  for (Sum& sum : sums) sum = -Sum{};  // Adding to -0 changes nothing, even a -0.
  for (int source = 0; source < job.source_count; ++source) {
    const auto weight = static_cast<Sum>(job.weights[source]);
    const Source* values = reinterpret_cast<const Source*>(job.sources[source]) + first;
    for (int lane = 0; lane < lanes; ++lane) sums[lane] += weight * widen(values[lane]);
  }
  Target results[lanes];  // NOLINT(modernize-avoid-c-arrays)
  for (int lane = 0; lane < lanes; ++lane) results[lane] = narrow<Target>(sums[lane]);
  for (int target = 0; target < job.target_count; ++target) {
    Target* values = reinterpret_cast<Target*>(job.targets[target]) + first;
    for (int lane = 0; lane < lanes; ++lane) values[lane] = results[lane];
  }
}

/// Calls `visit` with a value of the source's type, and one of the target's.
template <class Visit>
REPLIQ_HOST_DEVICE void with_types(const Combination& job, Visit visit) {
  const auto with_half = [&](auto half) {
    if (job.source_dtype == DType::f32) return visit(float{}, half);
    return job.target_dtype == DType::f32 ? visit(half, float{}) : visit(half, half);
  };
  if (job.source_dtype == DType::f16 || job.target_dtype == DType::f16) return with_half(Half{});
  if (job.source_dtype == DType::bf16 || job.target_dtype == DType::bf16)
    return with_half(BFloat{});
  return job.source_dtype == DType::f32 ? visit(float{}, float{}) : visit(double{}, double{});
}

}  // namespace repliq::detail
