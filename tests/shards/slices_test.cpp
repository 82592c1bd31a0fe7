#include "shards/fixture.hpp"
#include "support/corrupt.hpp"

namespace repliq::test {
namespace {

/// Ranks share no memory, and so are to each other as those of different hosts.
class Slices : public ShardTest {
 protected:
  Slices() : ShardTest({.deltas = Deltas::always, .shared_memory = false}) {}

  std::size_t bytes_of(const Box& box) const { return byte_size(weights.dtype, box.shape); }

  Whole weights{"w", DType::f32, {600, 1000}, 1};
  const Box left = weights.chunk(1, 0, 4);
};

TEST_F(Slices, AreAllThatTravelsAndThenTravelAsSteps) {
  NEEDS_RANKS(2);
  const Box right = weights.chunk(1, 3, 4);
  for (int version = 0; version < 4; ++version, weights.step()) {
    if (is_writer()) store.set("w", weights.view(weights.all()));
    store.sync();
    const std::uint64_t before = payload(context);
    const Snapshot snapshot = store.snapshot();
    if (is_last()) {
      EXPECT_FALSE(snapshot.is_resident("w", left, context.device(0)));
      snapshot.prefetch_boxes({{"w", left}, {"w", right}}, context.device(0)).wait();
      EXPECT_TRUE(snapshot.is_resident("w", {{7, 7}, {9, 9}}, context.device(0)));
      EXPECT_FALSE(snapshot.is_resident("w", context.device(0)));
      for (const Box& box : {left, right, Box{{7, 7}, {9, 9}}})
        EXPECT_TRUE(can_read(snapshot, weights, box));
      EXPECT_LE(payload(context) - before, 2 * bytes_of(left) / (version == 0 ? 1 : 20));
    }
    barrier();
  }
  if (is_last()) EXPECT_LE(replica_stats(context).live_bytes, 2 * bytes_of(left) + kibibyte);
}

TEST_F(Slices, OfEverNewBoxesDoNotPileUpAsBases) {
  NEEDS_RANKS(2);
  for (std::int64_t version = 0; version < 12; ++version) {
    if (is_writer()) store.set("w", weights.view(weights.all()));
    store.sync();
    if (is_last()) EXPECT_TRUE(can_read(store.snapshot(), weights, {{0, version}, left.shape}));
    barrier();
  }
  if (is_last())
    EXPECT_LE(context.memory().host_replica_stats().live_bytes, weights.bytes.size() + kibibyte);
}

TEST_F(Slices, ThatGoBadAreNamedAndRepaired) {
  NEEDS_RANKS(2);
  store.commit_shards({own_rows(weights)});
  const Box corner{{0, 500}, {100, 300}};
  const Snapshot snapshot = store.snapshot();
  if (is_last()) corrupt(context, snapshot.get_box("w", corner), 777);
  EXPECT_THAT(store.repair().mismatches,
              Contains(VerifyReport::Mismatch{"w", last_rank(), 0, true}));
  EXPECT_TRUE(can_read(snapshot, weights, corner));
  barrier();
}

TEST_F(Slices, OutsideTheArrayOrInsideAByteAreRefused) {
  const Whole nibbles("n", DType::f4, {4, 6}, 1);
  store.commit_shards({own_rows(weights), own_rows(nibbles)});
  const Snapshot snapshot = store.snapshot();
  EXPECT_THAT(message_of([&] {
                snapshot.get_box("w", {{0, 1}, weights.shape});
              }),
              HasSubstr(R"(does not fit in array "w")"));
  EXPECT_THAT(message_of([&] { snapshot.get_box("w", {{0}, {1}}); }), HasSubstr("does not fit"));
  EXPECT_THAT(message_of([&] {
                snapshot.get_box("n", {{0, 1}, {4, 2}});
              }),
              HasSubstr("splits a byte"));
  EXPECT_TRUE(can_read(snapshot, nibbles, {{0, 2}, {4, 2}}));
  barrier();
}

/// Rank 0 serves, and has the followers in its own process.
class SlicedFollowers : public Slices {
 protected:
  SlicedFollowers() { store.commit_shards({own_rows(weights)}); }

  Follower follower(bool shares_memory = false) {
    if (address.empty()) address = store.serve("0.0.0.0:0");
    return follow(
        "127.0.0.1" + address.substr(address.rfind(':')),
        with_token({.devices = "host", .deltas = Deltas::always, .shared_memory = shares_memory}));
  }
  static std::uint64_t received(const Follower& each) {
    return each.context().counters().tcp.bytes_received;
  }
  /// Returns what that has cost the follower.
  std::uint64_t read_left(Follower& each) {
    const std::uint64_t before = received(each);
    each.sync();
    EXPECT_TRUE(has(each.context(), each.snapshot().get_box("w", left), weights, left));
    return received(each) - before;
  }

  std::string address;
};

TEST_F(SlicedFollowers, FetchStepsFromTheOwnersAndFromEachOther) {
  std::vector<Follower> followers;
  if (is_writer()) followers = {follower(), follower()};
  for (int version = 0; version < 4; ++version) {
    for (Follower& each : followers)
      EXPECT_LE(read_left(each), bytes_of(left) / (version == 0 ? 1 : 20)) << version;
    barrier();
    weights.step();
    store.commit_shards({own_rows(weights)});
  }
  if (!is_writer()) return;
  EXPECT_EQ(payload(context), 0) << "the rank that serves has fetched the others' shards";
  EXPECT_EQ(store.status().followers.at(1).bytes_from_server, 0);
}

TEST_F(SlicedFollowers, OfOneHostShareASliceAndKeepItIfItStaysTheSame) {
  std::vector<Follower> followers;
  if (is_writer()) {
    followers = {follower(true), follower(true)};
    EXPECT_GT(read_left(followers[0]), 0);
    EXPECT_EQ(read_left(followers[1]), 0);
  }
  barrier();
  store.commit_shards({own_rows(weights)});
  for (Follower& each : followers) {
    EXPECT_EQ(read_left(each), 0);
    EXPECT_THAT(each.verify().mismatches, IsEmpty());
  }
  barrier();
}

TEST_F(SlicedFollowers, TakeNoWrongBytesFromARelay) {
  if (is_writer()) {
    Follower first = follower();
    Follower second = follower();
    corrupt(first.context(), first.snapshot().get_box("w", {{0, 0}, {600 / context.ranks(), 250}}),
            5);
    EXPECT_THAT(first.verify().mismatches, ElementsAre(VerifyReport::Mismatch{"w", 0, 0}));
    read_left(second);
  }
  barrier();
}

}  // namespace
}  // namespace repliq::test
