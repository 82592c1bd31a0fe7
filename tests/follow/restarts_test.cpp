#include "follow/fixture.hpp"

namespace repliq::test {
namespace {

using Restarts = FollowTest;

TEST_F(Restarts, AFollowerServesWhatItHasAndSaysThatItIsCutOff) {
  commit({"read", "unread"}, mebibyte, 1);
  serve();
  Options impatient = usual();
  impatient.timeout = 2s;
  Follower follower = follow(address, impatient);
  follower.get("read");
  EXPECT_TRUE(follower.connection().connected);
  server.reset();
  ASSERT_TRUE(eventually([&] { return !follower.connection().connected; }));
  EXPECT_THAT(follower.connection().cause, ::testing::Not(IsEmpty()));

  const Error error = thrown_by([&] { follower.get("unread"); });
  EXPECT_EQ(error.code(), ErrorCode::transport);
  EXPECT_THAT(error.what(), HasSubstr("cut off from the server at " + address));
  EXPECT_THAT(message_of([&] { follower.sync(); }), HasSubstr("cut off"));
  EXPECT_FALSE(follower.wait_for(2, 10ms));
  EXPECT_TRUE(holds(follower.context(), follower, "read", pattern(mebibyte, 1)));
  EXPECT_THAT(follower.verify().mismatches, IsEmpty());
  EXPECT_FALSE(follower.context().failed());
}

TEST_F(Restarts, AReadWaitsForAServerThatIsBackSoon) {
  commit({"w"}, 8 * mebibyte, 1);
  serve();
  const Follower follower = follow(address, usual());
  store().stop_serving();
  const Prefetch prefetch = follower.snapshot().prefetch();
  serve();
  ASSERT_TRUE(eventually([&] { return follower.connection().reconnections == 1; }));
  EXPECT_TRUE(holds(follower.context(), follower, "w", pattern(8 * mebibyte, 1)));
  EXPECT_EQ(follower.version(), 1) << "it is the same history";
}

TEST_F(Restarts, ANewHistoryIsNeverTakenForTheOld) {
  for (int version = 1; version <= 3; ++version)
    commit({"w", "unread", "old"}, mebibyte, 10UL * version);
  serve();
  Follower follower = follow(address, usual());
  const Snapshot old = follower.snapshot();
  old.get("w");

  restart();
  serve();
  ASSERT_TRUE(eventually([&] { return follower.connection().reconnections == 1; }));
  EXPECT_EQ(std::pair(follower.sync().version, follower.size()), std::pair(3UL, 3UL))
      << "a server that has no version yet takes nothing away";
  store().stop_serving();
  for (int version = 1; version <= 3; ++version) commit({"w", "unread"}, mebibyte, 100UL * version);
  serve();
  ASSERT_TRUE(follower.wait_for(4, 60s));
  EXPECT_FALSE(follower.contains("old"));
  EXPECT_TRUE(holds(follower.context(), follower, "w", pattern(mebibyte, 300)));
  EXPECT_TRUE(read(follower, old.get("w")) == pattern(mebibyte, 30));
  const Error error = thrown_by([&] { old.get("unread"); });
  EXPECT_EQ(error.code(), ErrorCode::evicted);
  EXPECT_THAT(error.what(), HasSubstr("array \"unread\" of version 3 is not resident"));

  commit({"w"}, mebibyte, 400);
  EXPECT_EQ(follower.sync().version, 5);
  EXPECT_EQ(follower.connection().server_version, 4);
  EXPECT_TRUE(holds(follower.context(), follower, "w", pattern(mebibyte, 400)));
}

TEST_F(Restarts, ArraysThatAreTheSameDoNotTravelAgain) {
  commit({"same", "held", "changed"}, mebibyte, 1);
  commit({"small", "small too"}, 100, 1);
  serve();
  Follower follower = follow(address, usual());
  const Snapshot held = follower.snapshot();
  held.prefetch().wait();
  ASSERT_TRUE(follower.wait_for(commit({"held"}, mebibyte, 50), 60s));
  const std::uint64_t before = received(follower);

  restart();
  commit({"small too"}, 100, 2);
  commit({"small"}, 100, 1);
  commit({"same", "held"}, mebibyte, 1);
  commit({"changed"}, mebibyte, 70);
  serve();
  ASSERT_TRUE(follower.wait_for(4, 60s));
  follower.snapshot().prefetch().wait();
  EXPECT_EQ(received(follower) - before, mebibyte);
  EXPECT_TRUE(holds(follower.context(), follower, "held", pattern(mebibyte, 2)));
  EXPECT_TRUE(holds(follower.context(), follower, "changed", pattern(mebibyte, 70)));
  const VerifyReport report = follower.verify();
  EXPECT_THAT(report.mismatches, IsEmpty());
  EXPECT_EQ(report.digest, store().verify().digest);
}

TEST_F(Restarts, AnotherStoreAtTheAddressIsNotFollowed) {
  commit({"w"}, 10, 1);
  serve();
  const Follower follower = follow(address, usual());
  restart("other");
  commit({"w"}, 10, 2);
  serve();
  EXPECT_TRUE(eventually([&] {
    return follower.connection().cause == R"(it now serves store "other", and not "test")";
  }));
  EXPECT_EQ(follower.version(), 1);
}

TEST_F(Restarts, AFollowerThatTakesItsServersPlaceDoesNotFollowItself) {
  commit({"w"}, 10, 1);
  serve();
  Follower follower = follow(address, usual());
  server.reset();
  follower.serve(address);
  EXPECT_TRUE(eventually(
      [&] { return follower.connection().cause == "that is now this follower's own address"; }));
  EXPECT_EQ(follower.version(), 1);
}

}  // namespace
}  // namespace repliq::test
