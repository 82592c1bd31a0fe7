#include <optional>

#include "lazy/fixture.hpp"
#include "training/fixture.hpp"

namespace repliq::test {
namespace {

class AverageFaults : public TrainingTest {
 protected:
  using TrainingTest::TrainingTest;
  bool is_last() const { return context.rank() == last_rank(); }

  std::vector<Contribution> numbered(const std::vector<ArrayInfo>& arrays) {
    std::vector<Contribution> parts = allocate(arrays);
    for (const Contribution& part : parts) fill(part.copy.arrays()[0].value, replica_of(part.copy));
    return parts;
  }
  /// Checks that nothing changed.
  std::string refusal(const std::vector<Contribution>& parts) {
    std::string message = message_of<AgreedError>([&] { average(parts); });
    for (const Contribution& part : parts) {
      EXPECT_TRUE(part.copy.valid());
      EXPECT_EQ(read(part.copy.arrays()[0].value)[0], replica_of(part.copy));
    }
    return message;
  }

  const ArrayInfo usual{"w", DType::f32, {409'600}};
};

TEST_F(AverageFaults, NameTheArrayAtWhichWorkingCopiesDiffer) {
  NEEDS_RANKS(2);
  const auto with_last = [&](const std::vector<ArrayInfo>& odd) {
    const auto parts = numbered(is_last() ? odd : std::vector{usual});
    std::string message = refusal(parts);
    EXPECT_EQ(message_of<AgreedError>([&] { verify(parts); }), message);
    return message;
  };
  EXPECT_EQ(with_last({{"w", DType::f32, {409'598}}}),
            "rank " + std::to_string(last_rank()) +
                ": working copies differ at array 0: device 0 has \"w\" as F32[409598], and device "
                "0 of rank 0 has \"w\" as F32[409600]");
  EXPECT_THAT(with_last({{"w", DType::f16, {819'200}}}), HasSubstr("\"w\" as F16[819200]"));
  EXPECT_THAT(with_last({{"v", DType::f32, {409'600}}}), HasSubstr("has \"v\" as"));
  EXPECT_THAT(with_last({usual, {"extra", DType::i8, {}}}),
              HasSubstr("\"extra\" as I8[], and device 0 of rank 0 has nothing"));
  const auto parts = numbered({usual});
  EXPECT_THAT(message_of<AgreedError>([&] { is_last() ? sum(parts) : average(parts); }),
              HasSubstr("different collective calls"));
}

TEST_F(AverageFaults, RefuseBadWeightsAndMissingDevices) {
  std::vector<Contribution> parts = numbered({{"w", DType::f32, {4}}});
  for (const double weight : {-1.0, double{NAN}, double{INFINITY}}) {
    if (is_last()) parts.back().weight = weight;
    EXPECT_THAT(refusal(parts), HasSubstr("must be finite and not negative"));
  }
  for (Contribution& part : parts) part.weight = 0;
  EXPECT_EQ(refusal(parts), "every weight is zero");
  if (is_last()) parts.push_back(parts.front());
  EXPECT_THAT(refusal(parts), HasSubstr("each device needs one working copy"));
  EXPECT_THAT(message_of([] { average({}); }), HasSubstr("no working copy"));
}

TEST_F(AverageFaults, ADroppedReductionFailsOnEveryRankUntilZeroed) {
  std::vector<Contribution> parts = numbered({{"w", DType::f32, {40'000}}});
  {
    Reduction pending = start_sum(parts);
    if (!is_last())
      EXPECT_THAT(message_of<AgreedError>([&] { pending.wait(); }),
                  HasSubstr("dropped before its wait"));
  }
  EXPECT_THAT(message_of<AgreedError>([&] { sum(parts); }), HasSubstr("is invalid"));
  Store store(context, "test", {.writer = last_rank()});
  if (is_last())
    EXPECT_THAT(message_of([&] { parts[0].copy.commit(store); }), HasSubstr("is invalid"));
  for (Contribution& part : parts) part.copy.zero();
  sum(parts);
  EXPECT_EQ(read(parts[0].copy["w"])[0], 0);
}

TEST(AverageStall, NamesTheRankWhoseCallerHasNotMarkedAnArray) {
  Context context({.timeout = 1500ms});
  std::vector<Contribution> parts;
  for (const Device device : context.devices())
    parts.push_back({{context, device, {{"a", DType::f32, {3}}, {"b", DType::f32, {3}}}}});
  Reduction pending = start_average(parts);
  pending.ready("b");
  if (context.rank() == last_rank()) EXPECT_TRUE(eventually([&] { return context.failed(); }));
  const std::string rank = "rank " + std::to_string(last_rank());
  EXPECT_THAT(message_of<FatalError>([&] { pending.wait(); }),
              AllOf(HasSubstr("held up by " + rank + " (on "),
                    HasSubstr(rank + " has not marked array \"a\" ready")));
}

TEST(AverageShutdown, EndsAReductionThatOutlivesItsContext) {
  std::optional<Context> context(std::in_place);
  std::vector<Contribution> parts;
  for (const Device device : context->devices())
    parts.push_back({{*context, device, {{"w", DType::f32, {9}}}}});
  Reduction pending = start_average(parts);
  context.reset();
  EXPECT_THAT(message_of<AgreedError>([&] { pending.wait(); }), HasSubstr("dropped"));
}

class AverageDeadline : public AverageFaults {
 protected:
  AverageDeadline() : AverageFaults({.timeout = 1s}) {}
};

TEST_F(AverageDeadline, LeavesWorkingCopiesInvalidUntilAPull) {
  NEEDS_RANKS(2);
  Store store(context, "test");
  std::vector<Contribution> parts = numbered({usual});
  if (context.rank() == 0) parts[0].copy.commit(store);
  store.sync();
  const void* address = parts[0].copy["w"].data();
  Reduction pending = start_average(parts);
  if (is_last()) EXPECT_TRUE(eventually([&] { return context.failed(); }));
  EXPECT_EQ(thrown_by<FatalError>([&] { pending.wait(); }).code(), ErrorCode::timeout);
  EXPECT_FALSE(parts[0].copy.valid());
  parts[0].copy.pull(store);
  EXPECT_TRUE(parts[0].copy.valid());
  EXPECT_EQ(parts[0].copy["w"].data(), address);
  EXPECT_TRUE(read(parts[0].copy["w"]) == Doubles(409'600, 0));
}

}  // namespace
}  // namespace repliq::test
