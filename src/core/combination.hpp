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

template <class T>
REPLIQ_HOST_DEVICE auto largest_finite() {
  if constexpr (std::is_class_v<T>) {
    return widen(T::of(T::infinity - 1));
  } else {
    return static_cast<T>(sizeof(T) == sizeof(float) ? 0x1.fffffep127 : 0x1.fffffffffffffp1023);
  }
}

/// Does the `lanes` elements from `first` on. It is `bounded` unless the job's bound is none.
/// With `aligned`, each operand's lanes are loaded or stored as one vector.
template <class Source, class Target, int lanes, bool bounded, bool aligned = false>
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
    [[maybe_unused]] Lanes<Source, aligned ? lanes : 1> vector;
    if constexpr (aligned) {
      vector = *reinterpret_cast<const Lanes<Source, lanes>*>(values);
      values = vector.lane;
    }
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
    if constexpr (aligned) {
      Lanes<Target, lanes> vector;
      for (int lane = 0; lane < lanes; ++lane) vector.lane[lane] = results[lane];
      *reinterpret_cast<Lanes<Target, lanes>*>(values) = vector;
    } else {
      for (int lane = 0; lane < lanes; ++lane) values[lane] = results[lane];
    }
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
