// What averages and sums make of each dtype, and of values at its limits.

#include <cmath>
#include <limits>
#include <random>
#include <thread>

#include "training/fixture.hpp"

namespace repliq::test {
namespace {

class Arithmetic : public TrainingTest {
 protected:
  /// Lends each device's copy of `values_of(replica)`, beside a small neighbour.
  template <class T>
  std::vector<Contribution> lend(const std::function<std::vector<T>(int)>& values_of) {
    std::vector<Contribution> parts;
    for (const Device device : context.devices()) {
      const std::vector<T> values = values_of(first_replica + device.index());
      const Array array = context.memory().clone(Array::borrow(values), device);
      parts.push_back({{context, {{"before", zeros(array.dtype(), {1}, device)}, {"a", array}}}});
    }
    return parts;
  }
  template <class T>
  void expect_everywhere(const std::vector<Contribution>& parts, const std::vector<T>& expected) {
    for (const Contribution& part : parts)
      EXPECT_TRUE(read_back<T>(context, part.copy["a"]) == expected);
  }
  void weigh_unevenly(std::vector<Contribution>& parts) {
    for (Contribution& part : parts) part.weight = 0.1 + 0.7 * replica_of(part.copy);
  }
  template <class T>
  void expect_equal_integers_to_stay() {
    std::vector<T> values(3000, 1);
    values.front() = std::numeric_limits<T>::min();
    values.back() = std::numeric_limits<T>::max();
    std::vector<Contribution> parts = lend<T>([&](int) { return values; });
    average(parts);
    weigh_unevenly(parts);
    start_average(parts).wait();
    expect_everywhere(parts, values);
  }
};

TEST_F(Arithmetic, IntegersAreAddedExactly) {
  constexpr std::int64_t large = (std::int64_t{1} << 58) + 1;
  using Longs = std::vector<std::int64_t>;
  std::vector<Contribution> parts = lend<std::int64_t>([&](int replica) {
    return Longs{large, -large, replica};
  });
  sum(parts);
  const std::int64_t triangle = replicas * (replicas - 1) / 2;
  expect_everywhere(parts, Longs{replicas * large, -replicas * large, triangle});
  for (Contribution& part : parts) part.weight = replica_of(part.copy) == replicas - 1 ? 3 : 0;
  start_sum(parts).wait();
  expect_everywhere(parts, Longs{3 * large * replicas, -3 * large * replicas, 3 * triangle});
}

TEST_F(Arithmetic, AMeanOfIntegersIsRoundedToEven) {
  if (replicas < 2) GTEST_SKIP() << "needs 2 replicas";
  using Shorts = std::vector<std::int16_t>;
  std::vector<Contribution> parts = lend<std::int16_t>([&](int replica) {
    return replica == 0 ? Shorts{0, 1, 0, -1, 32767} : Shorts{1, 2, -1, -2, 32765};
  });
  for (Contribution& part : parts) part.weight = replica_of(part.copy) == 0 ? replicas - 1 : 1;
  average(parts);
  expect_everywhere(parts, Shorts{0, 2, 0, -2, 32766});
}

TEST_F(Arithmetic, ACounterThatIsEqualEverywhereStays) {
  expect_equal_integers_to_stay<std::int8_t>();
  expect_equal_integers_to_stay<std::uint16_t>();
  expect_equal_integers_to_stay<std::int32_t>();
  expect_equal_integers_to_stay<std::int64_t>();
  expect_equal_integers_to_stay<std::uint64_t>();
}

TEST_F(Arithmetic, ASumThatOverflowsIsNamedAndChangesNothing) {
  const auto parts =
      allocate({{"w", DType::f32, {1}}, {"fits", DType::u8, {9}}, {"hits", DType::u8, {5000}}});
  std::vector<Contribution> doubled = parts;
  for (Contribution& part : doubled) {
    part.weight = 2;
    for (const auto& [name, array] : part.copy.arrays()) fill(array, 1);
    fill(part.copy["hits"].slice(0, 4000, 4001), 200);
  }
  const std::string cause = "the sum of array \"hits\" does not fit its dtype, U8";
  EXPECT_THAT(message_of<AgreedError>([&] { sum(doubled); }), HasSubstr(cause));
  EXPECT_TRUE(parts[0].copy.valid());
  EXPECT_THAT(read(parts[0].copy["w"]), ElementsAre(1));
  EXPECT_THAT(read(parts[0].copy["fits"]), Each(1));
  EXPECT_THAT(message_of<AgreedError>([&] { start_sum(doubled).wait(); }), HasSubstr(cause));
  EXPECT_FALSE(parts[0].copy.valid());
}

TEST_F(Arithmetic, ADtypeWithoutAnyIsRefusedByName) {
  for (const DType dtype : {DType::boolean, DType::f8_e4m3, DType::f4}) {
    const auto parts = allocate({{"w", DType::f32, {1}}, {"odd", dtype, {2}}});
    EXPECT_THAT(message_of<AgreedError>([&] { average(parts); }),
                HasSubstr("array \"odd\" is of dtype " + std::string(to_string(dtype))));
    EXPECT_THAT(verify(parts).mismatches, IsEmpty());
  }
}

TEST_F(Arithmetic, ComplexNumbersAreAdded) {
  const auto parts = allocate({{"a", DType::c64, {1}}});
  Floats parts_of_one{1, -2};
  for (const Contribution& part : parts) {
    context.memory().copy(part.copy["a"], Array::borrow(parts_of_one.data(), DType::c64, {1}));
  }
  sum(parts);
  const auto count = static_cast<float>(replicas);
  expect_everywhere(parts, Floats{count, -2 * count});
}

TEST_F(Arithmetic, AMeanOfEqualValuesIsFiniteAndOnHostsThatValue) {
  for (const auto& [dtype, largest, least] : {std::tuple(DType::f16, 65504.0, 0x1p-24),
                                              {DType::bf16, 0x1.fep127, 0x1p-133},
                                              {DType::f32, 0x1.fffffep127, 0x1p-149},
                                              {DType::f64, 0x1.fffffffffffffp1023, 0x1p-1074}}) {
    Doubles values{largest, -largest, least, -0.0};
    std::mt19937 random(1);  // NOLINT(*-random-generator-seed,cert-*): all ranks need the same.
    while (values.size() < 500) values.push_back(std::normal_distribution()(random));
    std::vector<Contribution> parts = allocate({{"frozen", dtype, {500}}});
    for (const bool weighted : {false, true}) {
      for (const Contribution& part : parts) write(part.copy["frozen"], values);
      const Doubles before = read(parts[0].copy["frozen"]);
      if (weighted) weigh_unevenly(parts);
      average(parts);
      const Doubles after = read(parts[0].copy["frozen"]);
      EXPECT_NEAR(after[0] / largest, 1, 0.03) << to_string(dtype);
      EXPECT_NEAR(after[1] / largest, -1, 0.03) << to_string(dtype);
      if (last_device().is_host())
        EXPECT_TRUE(after == before && std::signbit(after[3])) << to_string(dtype);
    }
  }
}

TEST_F(Arithmetic, AMeanKeepsInfinityAndNan) {
  std::vector<Contribution> parts = allocate({{"a", DType::f16, {3}}});
  for (const Contribution& part : parts) {
    const bool last = replica_of(part.copy) == replicas - 1;
    write(part.copy["a"], last ? Doubles{NAN, INFINITY, -INFINITY} : Doubles{1, 1, 1});
  }
  weigh_unevenly(parts);
  average(parts);
  EXPECT_THAT(read(parts[0].copy["a"]), ElementsAre(::testing::IsNan(), INFINITY, -INFINITY));
}

TEST_F(Arithmetic, ElementsThatViewsShareAreAddedOnce) {
  std::vector<Contribution> parts;
  std::vector<Array> memories;
  for (const Device device : context.devices()) {
    const Array& memory = memories.emplace_back(zeros(DType::f32, {400, 100}, device));
    parts.push_back({{context,
                      {{"column", memory.select(1, 7)},
                       {"top", memory.slice(0, 0, 300).transpose()},
                       {"row", memory.select(0, 0)},
                       {"bottom", memory.slice(0, 100, 400)}}}});
  }
  Reduction pending = start_sum(parts);
  for (const char* name : {"bottom", "row", "top"}) pending.ready(name);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  for (const Array& memory : memories) fill(memory, 1);
  pending.wait();
  EXPECT_TRUE(read(memories.back()) == Doubles(40'000, replicas));
}

TEST_F(Arithmetic, ViewsWithGapsThatOverlapAreRefusedAndThoseThatInterleaveAreNot) {
  for (const int start_of_right : {2, 1}) {
    std::vector<Contribution> parts;
    for (const Device device : context.devices()) {
      const Array memory = zeros(DType::f32, {3, 4}, device);
      fill(memory, 1);
      parts.push_back(
          {{context,
            {{"left", memory.slice(1, 0, 2)}, {"right", memory.slice(1, start_of_right, 4)}}}});
    }
    if (start_of_right == 2) {
      sum(parts);
    } else {
      EXPECT_THAT(message_of<AgreedError>([&] { sum(parts); }),
                  HasSubstr(R"("left" and "right" overlap)"));
    }
    EXPECT_THAT(read(parts[0].copy["right"]), Each(start_of_right == 2 ? replicas : 1));
  }
}

}  // namespace
}  // namespace repliq::test
