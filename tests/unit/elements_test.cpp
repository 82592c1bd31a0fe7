#include <cmath>

#include "core/conversion.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::BFloat;
using detail::Half;

/// Every finite value comes back, and every midpoint between two goes to the even one.
template <class Short>
void check_rounding() {
  for (std::uint16_t bits = 0; bits + 1U < Short::infinity; ++bits) {
    const double low = Short{bits}.value();
    const double middle = (low + Short::of(bits + 1).value()) / 2;
    ASSERT_EQ(Short::from(low).bits, bits);
    ASSERT_EQ(Short::from(-low).bits, bits | 0x8000);
    ASSERT_EQ(Short::from(middle).bits, bits + bits % 2);
    ASSERT_EQ(Short::from(std::nextafter(middle, 0.0)).bits, bits);
    ASSERT_EQ(Short::from(std::nextafter(middle, HUGE_VAL)).bits, bits + 1);
  }
  EXPECT_EQ(Short::from(-1e300).value(), -HUGE_VAL);
  EXPECT_EQ(Short::from(HUGE_VAL).value(), HUGE_VAL);
  EXPECT_TRUE(std::isnan(Short::from(NAN).value()));
}

TEST(Elements, HalfRoundsToNearestEven) {
  EXPECT_EQ(Half{0x7bff}.value(), 65504);
  EXPECT_EQ(Half{1}.value(), 0x1p-24);
  EXPECT_EQ(Half::from(65519.9).bits, 0x7bff);
  EXPECT_EQ(Half::from(65520).bits, 0x7c00);
  check_rounding<Half>();
}

TEST(Elements, BFloatIsTheTopOfAFloat) {
  for (std::uint32_t bits = 0; bits <= 0x7f80; ++bits) {
    ASSERT_EQ(BFloat::of(bits).value(), detail::same_bits<float>(bits << 16));
  }
  check_rounding<BFloat>();
}

TEST(Elements, FloatsSaturateInEveryInteger) {
  using detail::number_cast;
  EXPECT_EQ(number_cast<std::int64_t>(0x1p63), INT64_MAX);
  EXPECT_EQ(number_cast<std::int64_t>(-1e30F), INT64_MIN);
  EXPECT_EQ(number_cast<std::uint64_t>(1e30), UINT64_MAX);
  EXPECT_EQ(number_cast<std::uint16_t>(-0.5), 0);
  EXPECT_EQ(number_cast<std::int32_t>(0x1p31F), INT32_MAX);
}

}  // namespace
}  // namespace repliq::test
