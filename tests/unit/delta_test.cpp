#include <random>

#include <hwy/targets.h>

#include "device/host/kernels.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::DeltaShape;

const std::byte* start(const Bytes& bytes) {
  return reinterpret_cast<const std::byte*>(bytes.data());
}

Bytes find(const Bytes& now, const Bytes& base, std::size_t width, std::size_t room) {
  Bytes delta(room);
  delta.resize(detail::find_delta_bytes(start(now), start(base), {now.size() / width, width},
                                        std::as_writable_bytes(std::span(delta))));
  return delta;
}

TEST(Delta, HasTheDocumentedLayout) {
  const Bytes base(2 * (256 + 256 + 2));
  Bytes now = base;
  now[2 * 3 + 1] = 7;
  now[2 * 255] = 8;
  now[2 * 512] = now[2 * 513] = 9;
  EXPECT_THAT(find(now, base, 2, 100), ElementsAre(2, 0, 255, 3, 255, 0, 7, 8, 0, 9, 0, 9, 0));
  EXPECT_THAT(find(now, base, 2, 12), IsEmpty());
}

TEST(Delta, RebuildsAnyArrayWithEveryInstructionSet) {
  std::mt19937 random(5);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int round = 0; round < 60; ++round) {
      const std::size_t width = std::size_t{1} << round % 4;
      const DeltaShape shape{1 + random() % 9000, width};
      const Bytes base = pattern(shape.elements * width, round);
      Bytes now = base;
      for (std::size_t i = now.size() >> (random() % 12); i > 0; --i)
        now[random() % now.size()] ^= 1 << random() % 8;
      const Bytes delta = find(now, base, width, now.size() + shape.tiles());
      Bytes rebuilt(now.size());
      detail::apply_delta_bytes(reinterpret_cast<std::byte*>(rebuilt.data()), start(base), shape,
                                std::as_bytes(std::span(delta)));
      ASSERT_EQ(rebuilt, now) << hwy::TargetName(target) << ", round " << round;
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace repliq::test
