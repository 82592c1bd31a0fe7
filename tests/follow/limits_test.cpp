#include "follow/fixture.hpp"

namespace repliq::test {
namespace {

class PinLimits : public FollowTest {
 protected:
  /// A snapshot of a new version, which the server has heard of.
  Snapshot pin_next(Follower& follower, std::size_t bytes) {
    commit({"a", "b"}, bytes / 2, 10 * (store().version() + 1));
    follower.sync();
    Snapshot snapshot = follower.snapshot();
    follower.sync();
    follower.sync();
    return snapshot;
  }
};

TEST_F(PinLimits, ByDefaultTheOldestPinsGoOnceTheyCostFourStores) {
  constexpr std::size_t model = 18 * mebibyte;
  serve();
  Follower follower = follow(address, apart());
  std::vector<Snapshot> snapshots{pin_next(follower, model)};
  snapshots[0].get("a");
  while (snapshots.size() < 7) snapshots.push_back(pin_next(follower, model));
  const ServerStatus status = store().status();
  EXPECT_EQ(std::pair(status.pinned_bytes, status.evictions), std::pair(4 * model, 2UL));
  EXPECT_EQ(live_bytes(), 5 * model);

  EXPECT_TRUE(read(follower, snapshots[0].get("a")) == pattern(model / 2, 10));
  EXPECT_EQ(thrown_by([&] { snapshots[0].get("b"); }).code(), ErrorCode::evicted);
  EXPECT_EQ(thrown_by([&] { snapshots[1].prefetch().wait(); }).code(), ErrorCode::evicted);
  EXPECT_TRUE(read(follower, snapshots[2].get("b")) == pattern(model / 2, 31));
  EXPECT_TRUE(holds(follower.context(), follower, "a", pattern(model / 2, 70)));
  snapshots.clear();
  EXPECT_TRUE(eventually([&] { return live_bytes() == model; }));
}

TEST_F(PinLimits, ASnapshotThatIsResidentCostsTheServerNothing) {
  serve({.pin_limit = 0});
  Follower follower = follow(address, apart());
  std::vector<Snapshot> snapshots;
  while (snapshots.size() < 4) {
    snapshots.emplace_back(pin_next(follower, mebibyte)).prefetch().wait();
    follower.sync();
    follower.sync();
  }
  EXPECT_EQ(std::pair(live_bytes(), store().status().evictions), std::pair(1UL * mebibyte, 0UL));
}

TEST_F(PinLimits, SevenSlowFollowersCostFiveCopiesWithTheirBases) {
  constexpr std::size_t model = 2 * mebibyte;
  serve();
  std::vector<Follower> followers;
  while (followers.size() < 7)
    followers.push_back(follow(address, apart(Deltas::always), {.relay = false}));
  for (int turn = 0; turn < 21; ++turn) {
    commit({"w"}, model, turn);
    EXPECT_LE(live_bytes(), 5 * model) << "turn " << turn;
    for (Follower& follower : followers) follower.sync();
    EXPECT_TRUE(
        holds(followers[turn % 7].context(), followers[turn % 7], "w", pattern(model, turn)));
    for (Follower& follower : followers) follower.sync();
  }
  followers.clear();
  EXPECT_TRUE(eventually([&] { return live_bytes() == model; }));
}

}  // namespace
}  // namespace repliq::test
