#include "lazy/fixture.hpp"
#include "support/corrupt.hpp"

namespace repliq::test {
namespace {

using Mismatch = VerifyReport::Mismatch;

class Repair : public LazyTest, public ::testing::WithParamInterface<Sync> {
 protected:
  Repair() : LazyTest({.shared_memory = false}, {.mode = GetParam()}) {
    commit({"a", "b", "unread"}, values);
    store.sync({"a", "b"});
  }

  /// Host devices share their rank's replica, and so its damage.
  std::vector<Mismatch> damage(const std::string& name, int rank, bool repaired) {
    const Device last = context.devices().back();
    if (context.rank() == rank) corrupt(context, store.get(name, last), values.size() - 1);
    auto devices =
        static_cast<int>(sum_over_ranks(context.rank() == rank ? context.devices().size() : 0));
    std::vector<Mismatch> expected;
    for (int device = last.is_host() ? 0 : devices - 1; device < devices; ++device) {
      expected.push_back({name, rank, device, repaired});
    }
    return expected;
  }

  const Bytes values = pattern(100'001, 1);
};

INSTANTIATE_TEST_SUITE_P(Modes, Repair, ::testing::Values(Sync::immediate, Sync::lazy));

TEST_P(Repair, RestoresWhatVerifyNames) {
  NEEDS_RANKS(2);
  const VerifyReport sound = store.verify();
  EXPECT_THAT(sound.mismatches, IsEmpty());
  std::vector<Mismatch> expected = damage("b", last_rank(), false);
  EXPECT_EQ(store.verify().mismatches, expected);
  for (Mismatch& mismatch : expected) mismatch.repaired = true;
  const VerifyReport report = store.repair();
  EXPECT_EQ(report.mismatches, expected);
  EXPECT_EQ(report.digest, sound.digest);
  EXPECT_TRUE(holds(context, store, "b", values));
  EXPECT_EQ(store.snapshot().is_resident("unread", context.device(0)),
            is_writer() || GetParam() == Sync::immediate);
}

TEST_P(Repair, TrustsTheMajorityOverTheWriter) {
  NEEDS_RANKS(3);
  const std::vector<Mismatch> expected = damage("a", 0, true);
  EXPECT_EQ(store.repair().mismatches, expected);
  EXPECT_TRUE(holds(context, store, "a", values));
}

using LazyRepair = LazyTest;

TEST_F(LazyRepair, KnowsEachSmallArrayByItsCommitEvenAfterItHasMoved) {
  const Bytes values = pattern(30'000, 1);
  std::vector<std::string> names{"good", "bad"};
  for (int i = 0; i < 15; ++i) names.push_back("passing." + std::to_string(i));
  commit(names, values);
  const void* first_address = is_writer() ? store.get("bad").data() : nullptr;
  if (is_writer()) corrupt(context, store.get("bad"), 0);
  store.sync({"good"});
  for (int step = 0; step < 40; ++step) {
    names[0] = names[1] = "kept." + std::to_string(step);
    commit(names, values);
  }
  store.sync();
  EXPECT_TRUE(eventually([&] { return store.snapshot().is_resident("good", context.device(0)); }));
  store.sync({"good", "bad"});
  if (is_writer()) EXPECT_NE(store.get("bad").data(), first_address);
  const VerifyReport report = store.verify();
  EXPECT_EQ(report.mismatches.size(), report.replicas);
  EXPECT_THAT(report.mismatches, Each(::testing::Field(&Mismatch::name, "bad")));
  EXPECT_TRUE(holds(context, store, "good", values));
  EXPECT_TRUE(eventually([&] { return live_bytes() < 12 * mebibyte; }));  // Of 20 MiB written.
}

TEST_F(LazyRepair, IsNotOutvotedByCopiesOfABadCopy) {
  const Bytes values = pattern(100'001, 1);
  const Array strided = Array::borrow(values).slice(0, 0, 100'001, 2);
  if (is_writer()) {
    store.set("good", strided);
    store.set("bad", Array::borrow(values));
    corrupt(context, store.get("bad"), 7);
  }
  store.sync({"good", "bad"});
  const VerifyReport report = store.repair();
  EXPECT_EQ(report.mismatches.size(), report.replicas);
  for (const Mismatch& mismatch : report.mismatches)
    EXPECT_EQ(std::pair(mismatch.name, mismatch.repaired), std::pair(std::string("bad"), false));
}

}  // namespace
}  // namespace repliq::test
