#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/elements.hpp"

// Weighted sums of floats, for the host and for GPUs. They have no branch, so that they vectorize.
namespace repliq::detail {

/// What a result is kept within, against rounding that would take it outside.
enum class Bound {
  none,
  /// The least and the greatest source. For a mean, which so keeps equal values and never
  /// overflows.
  sources,
  /// The finite values of the dtype, if the sources are among them.
  finite,
};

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
  Bound bound = Bound::none;
};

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

template <class T>
REPLIQ_HOST_DEVICE auto largest_finite() {
  if constexpr (std::is_class_v<T>) {
    return widen(T::of(T::infinity - 1));
  } else {
    return static_cast<T>(sizeof(T) == sizeof(float) ? 0x1.fffffep127 : 0x1.fffffffffffffp1023);
  }
}

/// Does the `lanes` elements from `first` on. It is `bounded` unless the job's bound is none.
template <class Source, class Target, int lanes, bool bounded>
REPLIQ_HOST_DEVICE void combine_lanes(const Combination& job, std::int64_t first) {
  using Sum = decltype(widen(Source{}));
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  Sum sums[lanes];
  Sum least[lanes];
  Sum most[lanes];
  Target results[lanes];
  // NOLINTEND(modernize-avoid-c-arrays)
  const Sum infinity = widen(BFloat::of(BFloat::infinity));
  const Sum start =
      job.bound == Bound::finite ? static_cast<Sum>(largest_finite<Target>()) : -infinity;
  for (int lane = 0; lane < lanes; ++lane) {
    sums[lane] = -Sum{};  // Adding to -0 changes nothing, even a -0.
    least[lane] = -start;
    most[lane] = start;
  }
  for (int source = 0; source < job.source_count; ++source) {
    const auto weight = static_cast<Sum>(job.weights[source]);
    const Source* values = reinterpret_cast<const Source*>(job.sources[source]) + first;
    for (int lane = 0; lane < lanes; ++lane) {
      const Sum value = widen(values[lane]);
      sums[lane] += weight * value;
      least[lane] = least[lane] < value ? least[lane] : value;
      most[lane] = most[lane] > value ? most[lane] : value;
    }
  }
  for (int lane = 0; lane < lanes; ++lane) {
    Sum sum = sums[lane];
    if constexpr (bounded) {  // A NaN fails both comparisons, and stays.
      sum = least[lane] > sum ? least[lane] : sum;
      sum = most[lane] < sum ? most[lane] : sum;
    }
    results[lane] = narrow<Target>(sum);
  }
  for (int target = 0; target < job.target_count; ++target) {
    Target* values = reinterpret_cast<Target*>(job.targets[target]) + first;
    for (int lane = 0; lane < lanes; ++lane) values[lane] = results[lane];
  }
}

/// Calls `typed` with values of the source's type and of the target's, and with whether there is a
/// bound, as a std::bool_constant.
template <class Visit>
REPLIQ_HOST_DEVICE void with_types(const Combination& job, Visit typed) {
  const auto visit = [&](auto source, auto target) {
    job.bound == Bound::none || job.source_count == 0 ? typed(source, target, std::false_type{})
                                                      : typed(source, target, std::true_type{});
  };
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
