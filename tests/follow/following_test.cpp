#include <cmath>

#include "follow/fixture.hpp"
#include "support/corrupt.hpp"

namespace repliq::test {
namespace {

using Following = FollowTest;

TEST_F(Following, StartsFromTheNewestVersionAndSeesEveryKindOfChange) {
  commit({"old"}, 100, 1);
  commit({"large", "gone"}, 3 * mebibyte + 5, 2);
  serve();
  const Follower follower = follow(address, usual());
  EXPECT_EQ(std::tuple(follower.name(), follower.version(), follower.writer(), follower.mode()),
            std::tuple("test", 2, -1, Sync::lazy));
  EXPECT_FALSE(follower.snapshot().is_resident("large", follower.context().device(0)));
  const Snapshot before = follower.snapshot();

  Transaction change = store().begin();
  change.rename("old", "new");
  change.erase("gone");
  const Bytes nothing;
  change.set("empty", Array::borrow(nothing));
  change.set_metadata("step", "7");
  change.commit();
  commit({"large"}, 2 * mebibyte, 9);
  EXPECT_EQ(Follower(follower).sync().version, 4);
  EXPECT_EQ(follower.snapshot().metadata(), (Metadata{{"step", "7"}}));
  EXPECT_FALSE(follower.contains("gone") || follower.contains("old"));
  EXPECT_EQ(follower.get("empty").bytes(), 0);
  EXPECT_TRUE(holds(follower.context(), follower, "new", pattern(100, 1)));
  EXPECT_TRUE(holds(follower.context(), follower, "large", pattern(2 * mebibyte, 9)));
  EXPECT_TRUE(read(follower, before.get("gone")) == pattern(3 * mebibyte + 5, 3));
  EXPECT_EQ(Follower(follower).verify().digest, store().verify().digest);
}

TEST_F(Following, AnEmptyStoreGetsItsFirstVersionLater) {
  serve();
  const Follower follower = follow(address, usual());
  EXPECT_FALSE(follower.wait_for(1, 10ms));
  commit({"w"}, 10, 1);
  ASSERT_TRUE(follower.wait_for(1, 60s));
  EXPECT_TRUE(holds(follower.context(), follower, "w", pattern(10, 1)));
}

TEST_F(Following, StagesAPullAndGetsStepsFromWhatItHas) {
  Floats values(mebibyte);
  for (std::size_t at = 0; at < values.size(); ++at) values[at] = std::sin(static_cast<float>(at));
  store().set("w", Array::borrow(values));
  serve();
  const Follower follower = follow(address, usual(Deltas::always));
  WorkingCopy copy = follower.checkout(follower.context().device(0));
  for (std::uint64_t version = 2; version < 5; ++version) {
    const std::uint64_t before = received(follower);
    values[version] += 1;
    // The server must have heard which base the follower has.
    Follower(follower).sync();
    store().set("w", Array::borrow(values));
    ASSERT_TRUE(follower.wait_for(version, 60s));
    StagedPull staged = copy.stage(follower.snapshot());
    ASSERT_TRUE(eventually([&] { return staged.done(); }));
    EXPECT_EQ(staged.apply(), version);
    EXPECT_TRUE(read_back<float>(follower.context(), copy["w"]) == values);
    EXPECT_LT(received(follower) - before, 16 * kibibyte);
  }
}

TEST_F(Following, AnArrayThatIsCommittedAgainUnchangedStaysResident) {
  commit({"frozen", "trained"}, mebibyte, 1);
  serve();
  Follower follower = follow(address, usual());
  follower.snapshot().prefetch().wait();
  commit({"frozen"}, mebibyte, 1);
  commit({"trained"}, mebibyte, 7);
  follower.sync({"frozen", "trained"});
  EXPECT_EQ(received(follower), 3 * mebibyte);
  EXPECT_TRUE(holds(follower.context(), follower, "frozen", pattern(mebibyte, 1)));
  EXPECT_TRUE(holds(follower.context(), follower, "trained", pattern(mebibyte, 7)));
}

TEST_F(Following, VerifyNamesBytesThatHaveGoneBad) {
  commit({"a", "b"}, mebibyte, 1);
  serve();
  Follower follower = follow(address, usual());
  follower.snapshot().prefetch().wait();
  EXPECT_THAT(follower.verify().mismatches, IsEmpty());
  corrupt(follower.context(), follower.get("b"), 77);
  EXPECT_THAT(follower.verify().mismatches, Contains(VerifyReport::Mismatch{"b", 0, 0}));
}

TEST_F(Following, CannotChangeTheStore) {
  commit({"w"}, 10, 1);
  serve();
  Follower follower = follow(address, usual());
  const Bytes values = pattern(10, 2);
  const std::vector<std::function<void()>> changes{
      [&] { follower.set("w", Array::borrow(values)); }, [&] { follower.erase("w"); },
      [&] { follower.hand_over(0); },
      [&] {
        follower.broadcast({{"w", Array::borrow(values)}}, 0);
      },
      [&] { follower.checkout(follower.context().device(0)).broadcast(follower); }};
  for (const auto& change : changes) {
    const Error error = thrown_by(change);
    EXPECT_EQ(error.code(), ErrorCode::not_writer);
    EXPECT_THAT(error.what(), HasSubstr("only follows it"));
  }
  EXPECT_EQ(follower.sync().version, 1);
}

TEST_F(Following, ASnapshotKeepsItFollowingAndThenItLeaves) {
  commit({"w"}, mebibyte, 1);
  serve();
  std::optional<Snapshot> snapshot = follow(address, apart()).snapshot();
  commit({"w"}, mebibyte, 2);
  EXPECT_TRUE(std::ranges::equal(snapshot->get("w").values<std::uint8_t>(), pattern(mebibyte, 1)));
  snapshot.reset();
  EXPECT_TRUE(eventually([&] { return store().status().followers.empty(); }));
}

TEST_F(Following, AFollowerCanServeInItsTurn) {
  commit({"a", "b"}, mebibyte, 1);
  serve();
  Follower middle = follow(address, usual());
  Follower last = follow(middle.serve("127.0.0.1:0"), usual());
  EXPECT_TRUE(holds(last.context(), last, "a", pattern(mebibyte, 1)));
  const Snapshot first = last.snapshot();
  ASSERT_TRUE(eventually([&] { return middle.status().followers.at(0).pins == 1; }));
  ASSERT_TRUE(last.wait_for(commit({"a", "b"}, mebibyte, 5), 60s));
  EXPECT_TRUE(read(last, first.get("b")) == pattern(mebibyte, 2));
  EXPECT_TRUE(holds(last.context(), last, "b", pattern(mebibyte, 6)));
  EXPECT_EQ(last.verify().digest, store().verify().digest);

  store().stop_serving();
  ASSERT_TRUE(eventually([&] { return !last.connection().connected; }));
  EXPECT_THAT(last.connection().cause, HasSubstr("the server gets no new versions"));
  EXPECT_THAT(message_of([&] { last.sync(); }), HasSubstr("gets no new versions"));
  EXPECT_THAT(to_prometheus(middle.status()), HasSubstr(R"(repliq_fault{store="test"} 1)"));
  serve();
  EXPECT_TRUE(eventually([&] { return last.connection().connected; }));
}

TEST_F(Following, AChangeOfSignsAloneIsSeen) {
  serve();
  const Follower follower = follow(address, usual());
  for (const Floats& values : {Floats{-1, 1, -1, 1, 1, 1, -1, 1, -1, -1, -1, 1},
                               Floats{-1, 1, 1, -1, 1, 1, -1, 1, -1, -1, 1, -1}}) {
    ASSERT_TRUE(follower.wait_for(store().set("w", Array::borrow(values)), 60s));
    EXPECT_TRUE(holds(follower.context(), follower, "w", values));
  }
}

TEST_F(Following, AWaitEndsWhenTheFollowerIsClosed) {
  serve();
  const Follower follower = follow(address, usual());
  follower.context().close();
  EXPECT_THAT(message_of([&] { follower.wait_for(1, 1h); }), HasSubstr("has been destroyed"));
}

TEST_F(Following, TheStatusShowsEachFollower) {
  commit({"a", "b"}, mebibyte, 1);
  serve();
  const Follower follower = follow(address, usual(), {.name = "a \"name\"\n"});
  follower.get("a");
  ASSERT_TRUE(
      eventually([&] { return ask_status(address, token).followers.at(0).fetched_version == 1; }));
  const ServerStatus status = ask_status(address, token);
  EXPECT_EQ(std::tuple(status.store, status.address, status.version, status.arrays, status.bytes,
                       status.bytes_sent),
            std::tuple("test", address, 1, 2, 2 * mebibyte, mebibyte));
  const FollowerStatus& only = status.followers.at(0);
  EXPECT_EQ(
      std::tuple(only.name, only.version, only.lag, only.bytes_from_server, only.bytes_received),
      std::tuple("a \"name\"\n", 1, 0, mebibyte, mebibyte));
  EXPECT_THAT(to_json(status), HasSubstr(R"("name":"a \"name\"\n","version":1,"lag":0)"));
  EXPECT_THAT(
      to_prometheus(status),
      HasSubstr(R"(repliq_follower_lag_versions{store="test",follower="a \"name\"\n",id="2"} 0)"));
}

TEST_F(Following, BadInputIsRefusedByName) {
  Context plain({.alone = true});
  EXPECT_THAT(message_of([&] { Store(plain, "s", {.mode = Sync::lazy}).serve(address); }),
              AllOf(HasSubstr("needs a token"), HasSubstr("openssl rand")));
  EXPECT_THAT(message_of([&] { follow("127.0.0.1:1"); }), HasSubstr("needs its server's token"));
  EXPECT_THAT(message_of([&] { Store(plain, "s").serve(address, {.token = token}); }),
              HasSubstr("only a lazy store"));
  for (const char* wrong : {"", "7000", "host:", ":7000", "host:65536", "http://host:1"}) {
    EXPECT_THAT(message_of([&] { store().serve(wrong); }), HasSubstr("is not HOST:PORT"));
    EXPECT_THAT(message_of([&] { follow(wrong, usual()); }), HasSubstr("is not HOST:PORT"));
  }
  EXPECT_THAT(message_of([&] { serve({.lease = 1ms}); }), HasSubstr("lease of 0.001 s"));
  EXPECT_THAT(message_of([&] { store().status(); }), HasSubstr("does not serve"));
  serve();
  EXPECT_THAT(message_of([&] { serve(); }), HasSubstr("served already"));
  EXPECT_THAT(
      message_of([&] { Store(plain, "s", {.mode = Sync::lazy}).serve(address, {.token = token}); }),
      HasSubstr("Address already in use"));

  store().stop_serving();
  Options hasty = usual();
  hasty.start_timeout = 500ms;
  const Error absent = thrown_by([&] { follow(address, hasty); });
  EXPECT_EQ(absent.code(), ErrorCode::timeout);
  EXPECT_THAT(absent.what(), HasSubstr(address));
}

/// Each rank of a job takes part, and the last also follows.
TEST(FollowingAJob, GoesOnWhenTheWriterChanges) {
  NEEDS_RANKS(2);
  Context context({.token = token});
  Store store(context, "test", {.mode = Sync::lazy, .pin_limit = 0});
  const std::string address =
      context.all_gather(context.rank() == 0 ? store.serve("127.0.0.1:0") : "")[0];
  std::optional<Follower> follower;
  if (context.rank() == last_rank()) follower = follow(address, {.token = token});
  std::vector<Snapshot> snapshots;
  for (int turn = 0; turn <= world_size(); ++turn) {
    store.hand_over(turn % world_size());
    if (context.rank() == store.writer()) {
      const Bytes values = pattern(mebibyte + 1, turn);
      Transaction change = store.begin();
      for (const std::string& name : {std::string("shared"), std::to_string(turn)})
        change.set(name, Array::borrow(values));
      change.commit();  // A follower's pins do not count towards the store's limit.
    }
    store.sync();
    if (follower && follower->sync().version > 0) snapshots.push_back(follower->snapshot());
    barrier();
  }
  const std::uint64_t digest = store.verify().digest;
  for (std::size_t turn = 0; turn < snapshots.size(); ++turn) {
    EXPECT_TRUE(read_back(follower->context(), snapshots[turn].get("shared")) ==
                pattern(mebibyte + 1, turn));
    EXPECT_TRUE(
        holds(follower->context(), *follower, std::to_string(turn), pattern(mebibyte + 1, turn)));
  }
  if (follower)
    EXPECT_EQ(std::pair(snapshots.size(), follower->verify().digest),
              std::pair(world_size() + 1UL, digest));
  barrier();
}

}  // namespace
}  // namespace repliq::test
