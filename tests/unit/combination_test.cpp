#include <cmath>

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

template <class To, class From>
std::vector<To> combined(const std::vector<From>& values, DType from, DType to) {
  std::vector<To> results(values.size());
  const auto* source = reinterpret_cast<const std::byte*>(values.data());
  auto* target = reinterpret_cast<std::byte*>(results.data());
  const double weight = 1;
  combine_on_host({from, to, std::ssize(values), 1, 1, &source, &weight, &target});
  return results;
}

/// Every half, every midpoint between two, and the floats on either side of those.
template <class Short>
void expect_exact_conversions(DType dtype) {
  std::vector<Short> halves;
  std::vector<float> floats{3e38F, -3.4e38F, 65520, 1e-30F};
  for (std::uint32_t bits = 0; bits < 0x10000; ++bits) {
    const auto value = static_cast<float>(halves.emplace_back(Short::of(bits)).value());
    const auto middle = static_cast<float>((double{value} + Short::of(bits + 1).value()) / 2);
    floats.insert(floats.end(), {value, middle, std::nextafter(middle, 0.0F),
                                 std::nextafter(middle, 2 * middle)});
  }
  const auto same = [](double a, double b) {
    return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
  };
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    const auto wide = combined<float>(halves, dtype, DType::f32);
    for (std::size_t i = 0; i < halves.size(); ++i)
      ASSERT_TRUE(same(wide[i], halves[i].value())) << i;
    const auto narrow = combined<Short>(floats, DType::f32, dtype);
    for (std::size_t i = 0; i < floats.size(); ++i)
      ASSERT_TRUE(same(narrow[i].value(), Short::from(floats[i]).value())) << floats[i];
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Combination, ConvertsEveryHalfExactlyOnEveryInstructionSet) {
  expect_exact_conversions<Half>(DType::f16);
  expect_exact_conversions<BFloat>(DType::bf16);
}

}  // namespace
}  // namespace repliq::detail
