#include "reduce/weighted_sum.hpp"

#include <cstring>

#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

/// Rounds to nearest, ties to even.
template <class Integer>
Integer rounded_quotient(Integer dividend, Integer divisor) {
  Integer quotient = dividend / divisor;
  Integer rest = dividend % divisor;
  if (rest < 0) {
    --quotient;
    rest += divisor;
  }
  const bool up = rest > divisor - rest || (rest == divisor - rest && (quotient & 1) != 0);
  return quotient + (up ? 1 : 0);
}

WideInteger divide(WideInteger dividend, WideInteger divisor) {
  if (divisor == 1) return dividend;
  // Dividing in 128 bits is several times slower.
  const auto short_dividend = static_cast<std::int64_t>(dividend);
  const auto short_divisor = static_cast<std::int64_t>(divisor);
  if (short_dividend == dividend && short_divisor == divisor)
    return rounded_quotient(short_dividend, short_divisor);
  return rounded_quotient(dividend, divisor);
}

}  // namespace

void WeightedSum::clear() noexcept {
  sources_.clear();
  float_factors_.clear();
  integer_factors_.clear();
  targets_.clear();
}

void WeightedSum::add_source(const std::byte* source, Factor factor) {
  if (factor.of_floats == 0) return;
  sources_.push_back(source);
  float_factors_.push_back(factor.of_floats);
  integer_factors_.push_back(factor.of_integers);
}

Combination WeightedSum::job(DType from, DType to, std::size_t elements, Bound bound) const {
  return {from,
          to,
          static_cast<std::int64_t>(elements),
          static_cast<int>(sources_.size()),
          static_cast<int>(targets_.size()),
          sources_.data(),
          float_factors_.data(),
          targets_.data(),
          bound};
}

template <class Source, class Target>
std::optional<std::size_t> WeightedSum::add_integers(std::size_t elements,
                                                     WideInteger divisor) const {
  std::optional<std::size_t> overflow;
  for (std::size_t at = 0; at < elements; ++at) {
    WideInteger sum = 0;
    for (std::size_t source = 0; source < sources_.size(); ++source) {
      Source value{};
      std::memcpy(&value, sources_[source] + at * sizeof value, sizeof value);
      sum += WideInteger{value} * integer_factors_[source];
    }
    sum = divide(sum, divisor);
    const auto result = static_cast<Target>(sum);
    if (WideInteger{result} != sum && !overflow) overflow = at;
    for (std::byte* target : targets_)
      std::memcpy(target + at * sizeof result, &result, sizeof result);
  }
  return overflow;
}

std::optional<std::size_t> WeightedSum::add_on_host(DType dtype, Form from, Form to,
                                                    std::size_t elements,
                                                    const Rounding& rounding) const {
  std::optional<std::size_t> overflow;
  if (dtype == opaque_bytes) {
    for (std::byte* target : targets_) {
      if (!sources_.empty() && target != sources_.front())
        std::memcpy(target, sources_.front(), elements);
    }
    return overflow;
  }
  if (arithmetic_of(dtype) == Arithmetic::floating) {
    const auto dtype_in = [&](Form form) { return form == Form::plain ? dtype : sum_dtype(dtype); };
    // Halves are added up with so many digits to spare that rounding brings them back in bounds.
    const Bound bound = sum_dtype(dtype) == dtype ? rounding.bound : Bound::none;
    combine_on_host(job(dtype_in(from), dtype_in(to), elements, bound));
    return overflow;
  }
  with_type(dtype, [&]<class T>(T /*value*/) {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      overflow = to == Form::partial     ? add_integers<T, WideInteger>(elements, 1)
                 : from == Form::partial ? add_integers<WideInteger, T>(elements, rounding.divisor)
                                         : add_integers<T, T>(elements, rounding.divisor);
    }
  });
  return overflow;
}

}  // namespace repliq::detail
