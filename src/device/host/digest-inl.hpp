// The digest, a vector at a time. Highway compiles this file once for each instruction set, and so
// its guard is a toggle.
#if defined(REPLIQ_DIGEST_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef REPLIQ_DIGEST_INL
#undef REPLIQ_DIGEST_INL
#else
#define REPLIQ_DIGEST_INL
#endif

#include <array>
#include <numeric>
#include <utility>

#include <hwy/highway.h>

#include "core/digest.hpp"

HWY_BEFORE_NAMESPACE();
namespace repliq::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Calls `body` with a function that takes the vectors of some values in turn, and returns their
/// share of a digest in which they start at `first_word`.
template <class Lanes, class Body>
HWY_INLINE std::uint64_t digest_vectors([[maybe_unused]] Lanes lanes, std::size_t first_word,
                                        Body body) {
#if HWY_TARGET == HWY_SCALAR
  // A vector is one element here, and so may be a part of a word.
  std::uint64_t sum = 0;
  std::uint64_t word = 0;
  unsigned bits = 0;
  body([&](auto values) {
    word |= std::uint64_t{static_cast<hwy::MakeUnsigned<hn::TFromD<Lanes>>>(hn::GetLane(values))}
            << bits;
    bits = (bits + 8 * sizeof(hn::TFromD<Lanes>)) % 64;
    if (bits == 0) sum += digest_term(std::exchange(word, 0), first_word++);
  });
  return sum;
#else
  const hn::Repartition<std::uint64_t, Lanes> whole;
  const hn::Repartition<std::uint32_t, Lanes> halves;
  const std::size_t width = hn::Lanes(whole);
  std::array<std::uint64_t, 32> each{};
  for (std::size_t i = 0; i < width; ++i) each[i] = (first_word + i + 1) * digest_key_step;
  auto key = hn::LoadU(whole, each.data());
  const auto key_step = hn::Set(whole, width * digest_key_step);
  const auto factor_a = hn::Set(halves, digest_factor_a);
  const auto factor_b = hn::Set(halves, digest_factor_b);
  const auto factor_c = hn::Set(halves, digest_factor_c);

  auto sum = hn::Zero(whole);
  body([&](auto values) HWY_ATTR {
    auto x = hn::Add(hn::BitCast(whole, values), key);
    x = hn::Xor(x, hn::ShiftRight<31>(x));
    x = hn::Add(x, hn::MulEven(hn::BitCast(halves, x), factor_a));
    x = hn::Xor(x, hn::ShiftRight<32>(x));
    x = hn::Add(x, hn::MulEven(hn::BitCast(halves, x), factor_b));
    x = hn::Xor(x, hn::ShiftRight<29>(x));
    x = hn::Add(x, hn::MulEven(hn::BitCast(halves, x), factor_c));
    sum = hn::Add(sum, hn::Xor(x, hn::ShiftRight<32>(x)));
    key = hn::Add(key, key_step);
  });
  // GCC's AVX-512 reduction adds as signed numbers, which overflow.
  hn::StoreU(sum, whole, each.data());
  return std::accumulate(each.begin(), each.begin() + width, std::uint64_t{0});
#endif
}

}  // namespace repliq::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
