#include <optional>

#include "lazy/fixture.hpp"

namespace repliq::test {
namespace {

using LazySnapshots = LazyTest;

TEST_F(LazySnapshots, KeepTheirBytesThroughTenCommitsAndThenFreeThem) {
  commit({"changing", "constant"}, pattern(mebibyte, 1));
  store.sync();
  std::optional<Snapshot> pinned;
  if (is_last()) pinned = store.snapshot();
  barrier();
  for (int version = 2; version <= 11; ++version) commit({"changing"}, pattern(mebibyte, version));
  store.sync();
  if (is_writer())
    EXPECT_TRUE(eventually([&] { return live_bytes() == 3 * mebibyte; })) << live_bytes();
  barrier();
  if (pinned) {
    EXPECT_EQ(pinned->version(), 1);
    EXPECT_TRUE(read(pinned->get("changing")) == pattern(mebibyte, 1));
    EXPECT_EQ(pinned->get("constant").data(), store.get("constant").data());
  }
  pinned.reset();
  if (is_writer())
    EXPECT_TRUE(eventually([&] { return live_bytes() == 2 * mebibyte; })) << live_bytes();
}

TEST_F(LazySnapshots, AreServedByFormerWriters) {
  NEEDS_RANKS(2);
  std::vector<Snapshot> pinned;
  for (int turn = 0; turn < 2 * context.ranks(); ++turn) {
    store.hand_over(turn % context.ranks());
    commit({"w"}, pattern(mebibyte, turn));
    store.sync();
    if (is_last()) pinned.push_back(store.snapshot());
    barrier();
    commit({"w"}, pattern(8, 0));
  }
  store.sync();
  for (std::size_t turn = 0; turn < pinned.size(); ++turn)
    EXPECT_TRUE(read(pinned[turn].get("w")) == pattern(mebibyte, turn));
  pinned.clear();
  EXPECT_TRUE(eventually([&] { return live_bytes() < mebibyte; })) << live_bytes();
}

TEST_F(LazySnapshots, OutliveTheStoreOnEveryRank) {
  const Bytes values = pattern(mebibyte, 1);
  std::optional<Snapshot> pinned;
  {
    Store brief(context, "brief", {.mode = Sync::lazy});
    if (is_writer()) brief.set("w", Array::borrow(values));
    if (is_last() && brief.wait_for(1, 30s)) pinned = brief.snapshot();
  }
  barrier();
  if (pinned) EXPECT_TRUE(read(pinned->get("w")) == values);
  pinned.reset();
  EXPECT_TRUE(eventually([&] { return live_bytes() == 0; })) << live_bytes();
}

class PinLimit : public LazyTest {
 protected:
  PinLimit()
      : LazyTest({.deltas = Deltas::off},
                 {.mode = Sync::lazy, .pin_limit = mebibyte + mebibyte / 2}) {}
};

TEST_F(PinLimit, DoesNotCountARenamedArray) {
  commit({"a"}, pattern(2 * mebibyte, 1));
  store.sync();
  const Snapshot pinned = store.snapshot();
  barrier();
  if (is_writer()) {
    store.rename("a", "b");
    EXPECT_EQ(store.rename("b", "c"), 3);
  }
  store.sync();
  EXPECT_EQ(pinned.get("a").data(), store.get("c").data());
}

TEST_F(PinLimit, StopsNoWriterForAnIdleRankAndNamesOneThatPins) {
  for (int version = 1; version <= 10; ++version) commit({"a", "b"}, pattern(mebibyte, version));
  store.sync();
  std::optional<Snapshot> pinned;
  if (is_last()) pinned = store.snapshot();
  barrier();
  commit({"a"}, pattern(mebibyte, 11));
  store.sync();
  if (is_writer()) {
    // The writer hears of a pin with the acknowledgement of a later version.
    std::optional<Error> refusal;
    EXPECT_TRUE(eventually([&] {
      try {
        commit({"b"}, pattern(mebibyte, 12));
      } catch (const Error& error) {
        refusal = error;
      }
      return refusal.has_value();
    }));
    EXPECT_EQ(refusal->code(), ErrorCode::pin_limit);
    EXPECT_THAT(refusal->what(),
                AllOf(HasSubstr("would pin 2.0 MiB, and the limit is 1.5 MiB"),
                      HasSubstr("version 10, on rank " + std::to_string(last_rank()))));
  }
  barrier();
  pinned.reset();
  if (!is_writer()) return;
  EXPECT_TRUE(eventually([&] {
    try {
      commit({"b"}, pattern(mebibyte, 13));
      return true;
    } catch (const Error&) {
      return false;
    }
  }));
}

}  // namespace
}  // namespace repliq::test
