#include <random>

#include "lazy/fixture.hpp"
#include "support/corrupt.hpp"
#include "support/weights.hpp"

namespace repliq::test {
namespace {

constexpr std::int64_t size = mebibyte + 8 * 77;

/// In both modes, with every rank holding a copy of its own.
class DeltaTest : public LazyTest, public ::testing::WithParamInterface<Sync> {
 protected:
  DeltaTest()
      : LazyTest({.deltas = Deltas::always, .shared_memory = false, .chunk_bytes = 256 * kibibyte},
                 {.mode = GetParam()}) {}
  void SetUp() override { NEEDS_RANKS(2); }

  void change(std::int64_t one_byte_in) {
    for (std::int64_t i = 0; i < size / one_byte_in; ++i)
      values[random() % size] ^= 1 + random() % 255;
  }
  /// Returns how many bytes deltas saved this rank, if it `reads`.
  std::uint64_t publish(DType dtype = DType::bf16, bool reads = true) {
    const std::uint64_t before = context.counters().bytes_saved_by_deltas;
    const Array array = Array::borrow(std::as_const(values).data(), dtype,
                                      {static_cast<std::int64_t>(8 * size / bits(dtype))});
    if (is_writer()) store.set("w", array);
    store.sync();
    if (reads) EXPECT_TRUE(holds(context, store, "w", array));
    store.sync();
    return context.counters().bytes_saved_by_deltas - before;
  }

  /// A lazy reader may get its copy from a neighbour, which has let go of the base by then.
  void expect_to_save(std::uint64_t saved, std::uint64_t least) {
    const bool with_writer = sum_over_ranks(is_writer() ? context.node() : 0) ==
                             static_cast<std::uint64_t>(context.node());
    const bool sure =
        GetParam() == Sync::immediate || context.nodes() == context.ranks() || with_writer;
    if (sure && !is_writer()) EXPECT_GT(saved, least);
    EXPECT_GT(sum_over_ranks(saved), least);
  }

  Bytes values = pattern(size, 1);
  std::mt19937 random{1};
};

INSTANTIATE_TEST_SUITE_P(Deltas, DeltaTest, ::testing::Values(Sync::immediate, Sync::lazy));

TEST_P(DeltaTest, CarryOnlyTheChangedElementsOfAnyWidth) {
  EXPECT_EQ(publish(), 0);
  for (const DType dtype : {DType::f4, DType::bf16, DType::f32, DType::f64}) {
    change(500);
    values.back() ^= 0x80;
    std::fill_n(values.begin() + 5000, 3000, static_cast<std::uint8_t>(dtype));
    expect_to_save(publish(dtype), size * 97 / 100);
  }
  EXPECT_EQ(context.counters().deltas_rejected, 0);
}

TEST_P(DeltaTest, GiveWayToTheWholeArrayWhenMostOfItChanged) {
  publish();
  values = pattern(size, 2);
  const std::uint64_t before = network(context.counters()).bytes_received;
  EXPECT_EQ(publish(), 0);
  EXPECT_LE(network(context.counters()).bytes_received - before, size);
  change(500);
  std::copy_n(pattern(size, 3).begin(), 8 * 77, values.begin() + mebibyte);
  expect_to_save(publish(), size * 9 / 10);
}

TEST_P(DeltaTest, ShrinkWeightsWithABaseAndWithoutThroughAWorkingCopy) {
  Weights weights(200'000);
  const Array live = context.memory().allocate(DType::f32, {200'000}, context.device(0));
  WorkingCopy copy(context, {{"w", live}});
  for (int step = 0; step < 3; ++step) {
    weights.step(3e-6F);
    if (is_writer()) context.memory().copy(live, Array::borrow(weights.fp32()));
    if (is_writer()) copy.commit(store);
    store.sync();
    copy.pull(store);
    EXPECT_TRUE(read_back<float>(context, live) == weights.fp32());
    store.sync();
  }
  const Counters counters = context.counters();
  // Arrays with no base stay with NCCL.
  if (sum_over_ranks(both_ways(counters.nccl)) == 0)
    expect_to_save(counters.bytes_saved_by_compression, live.bytes() / 8);
  expect_to_save(counters.bytes_saved_by_deltas, live.bytes() * 12 / 10);
  EXPECT_GT(is_writer() ? counters.seconds_encoding : counters.seconds_decoding, 0);
}

TEST_P(DeltaTest, AreCodedOnceAndPassedOnAsTheyAre) {
  publish();
  const std::uint64_t before = context.counters().bytes_encoded;
  change(100);
  const std::uint64_t saved = publish();
  expect_to_save(saved, size * 9 / 10);
  const std::uint64_t encoded = context.counters().bytes_encoded - before;
  // The last chunk is too short to code.
  EXPECT_EQ(encoded, is_writer() ? mebibyte : 0);
}

TEST_P(DeltaTest, CarrySmallArraysToo) {
  for (int round = 0; round < 2; ++round) {
    change(1000);
    const Array rows = Array::borrow(values).slice(0, 0, 100'000).reshape({100, 1000});
    if (is_writer()) {
      Transaction change = store.begin();
      for (int row = 0; row < 100; ++row) change.set(std::to_string(row), rows.select(0, row));
      change.commit();
    }
    store.sync();
    for (int row = 0; row < 100; row += 33)
      EXPECT_TRUE(holds(context, store, std::to_string(row), rows.select(0, row)));
    store.sync();
  }
  expect_to_save(context.counters().bytes_saved_by_deltas, 80'000);
}

TEST_P(DeltaTest, PassBetweenGpusAndHosts) {
  if (context.device(0).is_host()) GTEST_SKIP() << "needs GPUs";
  Options options{.deltas = Deltas::always, .shared_memory = false};
  if (is_last()) options.devices = "host";
  Context mixed(options);
  Store weights(mixed, "mixed", {.mode = GetParam()});
  Weights source(100'000);
  for (const int root : {0, 0, last_rank(), last_rank()}) {
    source.step(1e-4F);
    const std::vector<std::uint16_t> halves = source.bf16();
    const Array value = Array::borrow(halves.data(), DType::bf16, {100'000});
    weights.broadcast({{"w", value}}, root);
    EXPECT_TRUE(holds(mixed, weights, "w", value));
    weights.sync();
  }
  if (world_rank() == 0 || is_last()) EXPECT_GT(mixed.counters().bytes_saved_by_deltas, 150'000);
  EXPECT_GT(sum_over_ranks(mixed.counters().bytes_saved_by_compression), 50'000);
  EXPECT_EQ(mixed.counters().deltas_rejected, 0);
}

TEST_P(DeltaTest, HoldNoGpuMemoryForABase) {
  if (context.device(0).is_host()) GTEST_SKIP() << "needs GPUs";
  publish();
  for (int round = 0; round < 2; ++round) {
    const Snapshot pinned_past_the_commit = store.snapshot();
    change(1000);
    commit({"w"}, values);
  }
  if (GetParam() == Sync::lazy) store.sync();
  // Only an immediate store's reader still has the first version, as its newest.
  const std::size_t copies = is_writer() || GetParam() == Sync::immediate ? 1 : 0;
  EXPECT_TRUE(eventually([&] { return live_bytes() / size == copies; })) << live_bytes();
  barrier();
  expect_to_save(publish(DType::u8), size * 95 / 100);
}

TEST_P(DeltaTest, StartFromWhatEachRankReallyHas) {
  publish();
  for (int round = 0; round < 4; ++round) {
    change(2000);
    publish(DType::bf16, !is_last());
  }
  change(2000);
  expect_to_save(publish(), size * 95 / 100);

  store.hand_over(last_rank());
  change(2000);
  expect_to_save(publish(), 0);
}

TEST_P(DeltaTest, AreSentWholeOnceTheirBaseHasGone) {
  if (GetParam() == Sync::immediate) GTEST_SKIP() << "its readers hold the base until the push";
  publish();
  barrier();
  change(2000);
  publish(DType::bf16, false);
  context.memory().purge();
  barrier();
  EXPECT_EQ(publish(), 0);
}

TEST_P(DeltaTest, AreDiscardedWhenTheirResultIsWrong) {
  publish();
  for (const Device device : context.devices()) {
    // Host devices all read one replica.
    if (is_last() && (device.index() == 0 || !device.is_host()))
      corrupt(context, store.get("w", device), mebibyte - 3);
  }
  barrier();
  values[7] ^= 1;
  publish();
  EXPECT_GE(sum_over_ranks(context.counters().deltas_rejected), 1);
  values[9] ^= 1;
  expect_to_save(publish(), 0);
  EXPECT_THAT(store.verify().mismatches, IsEmpty());
}

TEST_P(DeltaTest, KeepNoBaseForAnArrayThatHasGone) {
  const Array value = Array::borrow(values).slice(0, 0, mebibyte);
  commit({"w"}, values);
  for (int step = 0; step < 30; ++step) {
    store.sync();
    const Snapshot before = store.snapshot();
    barrier();
    if (is_writer()) {
      const std::string name = random() % 2 == 0 ? "w" : "new" + std::to_string(step);
      Transaction change = store.begin();
      change.erase("w");
      change.set(name, value);
      change.rename(name, "w");
      change.commit();
    }
    store.sync();
    (step % 3 == 0 ? before : store.snapshot()).get("w");
    if (step % 7 == 0) store.hand_over(step % context.ranks());
  }
  barrier();
  if (is_writer()) store.erase("w");
  store.sync();
  EXPECT_TRUE(eventually([&] { return live_bytes() == 0; })) << live_bytes();
}

TEST_P(DeltaTest, FollowAWriterThatCommitsFromEachDeviceInTurn) {
  if (GetParam() != Sync::lazy) GTEST_SKIP() << "needs lazy mode";
  for (std::size_t step = 0; step < 5; ++step) {
    const DeviceScope scope(context,
                            context.devices()[is_writer() ? step % context.devices().size() : 0]);
    change(1000);
    const std::uint64_t saved = publish();
    if (step > 0) expect_to_save(saved, size / 2);
  }
}

TEST(Deltas, NeedNoMoreStagingMemoryThanRawChunks) {
  Context context(
      {.nccl = false, .deltas = Deltas::always, .threads = 8, .memory_limit = 24 * mebibyte});
  Store store(context, "test");
  Bytes values = pattern(4 * mebibyte, 1);
  for (int round = 0; round < 2; ++round) {
    ++values[5];
    std::vector<NamedArray> arrays{{"w", Array::borrow(values)}};
    for (int small = 0; small < 16; ++small)
      arrays.push_back({std::to_string(small), Array::borrow(values).slice(0, 0, 40'000)});
    store.broadcast(arrays, 0);
    EXPECT_TRUE(holds(context, store, "w", values));
  }
}

TEST(DeltasByDefault, CrossBetweenNodesAndNowhereElse) {
  for (const Sync mode : {Sync::immediate, Sync::lazy}) {
    Context context({.nccl = false});
    Store store(context, "test", {.mode = mode});
    Bytes values = pattern(size, 1);
    for (int round = 0; round < 2; ++round) {
      values[100] ^= 1;
      store.broadcast({{"w", Array::borrow(values)}}, 0);
      // One rank of a node goes first, so that the same one fetches each time.
      if (context.local_rank() == 0) store.get("w");
      barrier();
      EXPECT_TRUE(holds(context, store, "w", values));
    }
    const std::uint64_t saved = sum_over_ranks(context.counters().bytes_saved_by_deltas);
    EXPECT_GE(saved, (context.nodes() - 1) * size * 99 / 100);
    if (context.nodes() == 1) EXPECT_EQ(saved, 0);
  }
}

}  // namespace
}  // namespace repliq::test
