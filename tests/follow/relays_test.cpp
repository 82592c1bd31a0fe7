#include "follow/fixture.hpp"
#include "support/corrupt.hpp"

namespace repliq::test {
namespace {

using Relays = FollowTest;
constexpr std::size_t relayed_bytes = 6 * mebibyte;

TEST_F(Relays, FollowersOfOneHostShareOneCopyThatOutlivesItsOwner) {
  serve();
  std::optional<Follower> owner = follow(address, usual());
  const Follower second = follow(address, usual());
  const auto pull = [&](const Follower& follower) {
    EXPECT_TRUE(follower.wait_for(store().version(), 60s));
    return read(follower, follower.checkout(follower.context().device(0))["w"]);
  };
  for (int version = 1; version <= 6; ++version) {
    commit({"w"}, relayed_bytes, version);
    EXPECT_TRUE(pull(*owner) == pattern(relayed_bytes, version));
    EXPECT_TRUE(pull(second) == pattern(relayed_bytes, version));
  }
  EXPECT_EQ(received(second), 0);
  EXPECT_EQ(second.context().memory().host_replica_stats().live_bytes, 0);
  EXPECT_LE(owner->context().memory().host_replica_stats().reserved_bytes, 4 * relayed_bytes)
      << "loans come back";

  // The owner goes on, and must not reuse the block.
  const Snapshot held = second.snapshot();
  for (int version = 7; version <= 10; ++version) {
    commit({"w"}, relayed_bytes, version);
    pull(*owner);
  }
  pull(second);
  owner.reset();
  const Follower third = follow(address, usual());
  EXPECT_TRUE(pull(third) == pattern(relayed_bytes, 10));
  EXPECT_EQ(received(third), 0) << "a borrower lends in its turn";
  EXPECT_TRUE(read(second, held.get("w")) == pattern(relayed_bytes, 6));
}

TEST_F(Relays, OneThatHasItsValuesOnlyOnADeviceServesItsHostFromThere) {
  commit({"w"}, relayed_bytes, 1);
  serve();
  const Follower first = follow(address, usual());
  const Follower second = follow(address, usual());
  first.snapshot().prefetch().wait();
  for (const Follower& follower : {second, first})
    EXPECT_TRUE(holds(follower.context(), follower, "w", pattern(relayed_bytes, 1)));
  EXPECT_EQ(received(second), 0);
}

TEST_F(Relays, TheServerSendsOneCopyToFollowersThatReadAtOnce) {
  commit({"a", "b", "c"}, relayed_bytes, 1);
  serve();
  std::vector<Follower> followers;
  for (int count = 0; count < 4; ++count)
    followers.push_back(follow(address, count < 2 ? apart() : usual()));
  std::vector<Prefetch> prefetches;
  for (const Follower& follower : followers) prefetches.push_back(follower.snapshot().prefetch());
  for (const Prefetch& prefetch : prefetches) prefetch.wait();
  for (const Follower& follower : followers)
    EXPECT_TRUE(holds(follower.context(), follower, "c", pattern(relayed_bytes, 3)));
  EXPECT_EQ(server.value().context.counters().tcp.bytes_sent, 3 * relayed_bytes);
}

TEST_F(Relays, OneThatLeavesInMidTransferIsPassedOver) {
  commit({"w"}, 8 * relayed_bytes, 1);
  serve();
  const Follower relay = follow(address, apart());
  relay.get("w");
  Options in_small_chunks = apart();
  in_small_chunks.chunk_bytes = 16 * kibibyte;
  const Follower reader = follow(address, in_small_chunks);
  const Prefetch prefetch = reader.snapshot().prefetch();
  ASSERT_TRUE(eventually([&] { return received(reader) > 0; }));
  relay.context().close();
  prefetch.wait();
  EXPECT_TRUE(holds(reader.context(), reader, "w", pattern(8 * relayed_bytes, 1)));
  EXPECT_LT(received(reader), 9 * relayed_bytes) << "it goes on from what it has";
}

TEST_F(Relays, WrongBytesOfOneAreNotTaken) {
  serve();
  for (const Options& options : {apart(), usual()}) {
    commit({"w"}, relayed_bytes, store().version());
    const Follower relay = follow(address, options);
    corrupt(relay.context(), relay.get("w"), 77);
    const Follower reader = follow(address, options);
    EXPECT_TRUE(
        holds(reader.context(), reader, "w", pattern(relayed_bytes, store().version() - 1)));
    const Counters counters = reader.context().counters();
    EXPECT_EQ(
        received(reader) + both_ways(counters.shared_memory) + both_ways(counters.exported_memory),
        2 * relayed_bytes);
  }
}

TEST_F(Relays, OneThatDoesNotRelayIsNoSource) {
  commit({"w"}, relayed_bytes, 1);
  serve();
  const Follower first = follow(address, apart(), {.relay = false});
  first.get("w");
  const Follower second = follow(address, apart());
  EXPECT_TRUE(holds(second.context(), second, "w", pattern(relayed_bytes, 1)));
  EXPECT_EQ(first.context().counters().tcp.bytes_sent, 0);
}

}  // namespace
}  // namespace repliq::test
