#include <map>
#include <optional>

#include "lazy/fixture.hpp"

namespace repliq::test {
namespace {

using LazyReads = LazyTest;

TEST_F(LazyReads, MoveOnlyWhatIsReadWhileTheWriterSleeps) {
  const Bytes large = pattern(3 * mebibyte + 5, 1);
  const Bytes small = pattern(10, 2);
  const std::uint64_t at_start = payload(context);
  commit({"read", "unread"}, large);
  commit({"tiny"}, small);
  commit({"next"}, small);
  ASSERT_TRUE(store.wait_for(3, 30s));
  EXPECT_EQ(store.list().size(), 4);
  EXPECT_EQ(payload(context), at_start);
  if (!is_writer()) EXPECT_EQ(live_bytes(), 0);
  barrier();

  if (is_writer()) std::this_thread::sleep_for(100ms);
  if (is_last()) {
    EXPECT_TRUE(holds(context, store, "read", large));
    EXPECT_TRUE(holds(context, store, "tiny", small));
  }
  barrier();
  if (is_writer()) return;
  EXPECT_EQ(payload(context) - at_start, is_last() ? large.size() + small.size() : 0);
  EXPECT_LE(live_bytes(), is_last() ? large.size() + 512 : 0);
  EXPECT_EQ(store.snapshot().is_resident("read", context.device(0)), is_last());
  EXPECT_FALSE(store.snapshot().is_resident("next", context.device(0)));
}

TEST_F(LazyReads, OfSmallArraysBringWholePacks) {
  const Bytes values = pattern(1000, 1);
  std::vector<std::string> names;
  for (int i = 0; i < 2000; ++i) names.push_back(std::to_string(i));
  commit(names, values);
  store.broadcast(
      {{"full", Array::borrow(values)}, {"empty", Array::borrow(values).slice(0, 0, 0)}}, 0);
  EXPECT_TRUE(store.snapshot().is_resident("empty", context.device(0)));
  EXPECT_EQ(read(store.get("0")), values);
  const Snapshot pinned = store.snapshot();
  EXPECT_TRUE(pinned.is_resident("1", context.device(0)));
  EXPECT_EQ(pinned.is_resident("1999", context.device(0)), is_writer());
  barrier();
  const SyncReport report = store.sync({"1998", "1999"});
  if (world_size() > 1) EXPECT_EQ(std::pair(report.arrays, report.bytes), std::pair(2UL, 2000UL));
  for (const std::string& name : names) ASSERT_EQ(read(pinned.get(name)), values) << name;
  EXPECT_LT(network(context.counters()).transfers, 10 * world_size());
}

TEST_F(LazyReads, OfAFewSmallArraysDoNotKeepAFormerWritersPacks) {
  const Bytes values = pattern(30'000, 1);
  std::vector<std::string> names;
  for (int i = 0; i < 340; ++i) names.push_back(std::to_string(i));
  commit(names, values);
  store.sync(names);
  store.hand_over(last_rank());
  if (is_writer()) {
    Transaction change = store.begin();
    for (int i = 0; i < 340; ++i) {
      if (i % 17 != 0) change.erase(names[i]);
    }
    change.commit();
  }
  for (int step = 0; step < 200; ++step) commit({"step"}, values);
  store.sync();
  EXPECT_TRUE(eventually([&] { return live_bytes() < 4 * mebibyte; }));  // Of 10 MiB.
  EXPECT_TRUE(holds(context, store, "17", values));
}

TEST_F(LazyReads, OfSmallArraysPinWholePacks) {
  Store limited(context, "limited", {.mode = Sync::lazy, .pin_limit = mebibyte});
  if (context.rank() != 0) return;
  const Bytes values = pattern(30'000, 1);
  std::vector<Snapshot> pinned;
  const Error error = thrown_by([&] {
    while (pinned.size() < 6) {
      Transaction change = limited.begin();
      for (int i = 0; i < 17; ++i) change.set(std::to_string(i), Array::borrow(values));
      for (int i = 1; i < 17; ++i) change.erase(std::to_string(i));
      change.commit();
      pinned.push_back(limited.snapshot());
    }
  });
  EXPECT_EQ(error.code(), ErrorCode::pin_limit);
}

TEST_F(LazyReads, TakeTheExpectedPath) {
  NEEDS_RANKS(2);
  const char* expected = std::getenv("EXPECTED_PATH");  // NOLINT(concurrency-mt-unsafe)
  if (expected == nullptr) GTEST_SKIP() << "EXPECTED_PATH is not set";
  const Bytes values = pattern(20 * mebibyte, 1);
  commit({"w"}, values);
  store.sync();
  if (is_last()) EXPECT_TRUE(holds(context, store, "w", values));
  const Counters counters = context.counters();
  const std::map<std::string, std::uint64_t> paths{
      {"loan", counters.shared_memory.bytes_received},
      {"exported", counters.exported_memory.bytes_received},
      {"network", network(counters).bytes_received},
      {"nccl", both_ways(counters.nccl)}};
  if (is_last()) EXPECT_GE(paths.at(expected), values.size());
}

TEST_F(LazyReads, CauseOneTransferIntoEachNodeAndOneOutOfTheWriters) {
  NEEDS_RANKS(2);
  const Bytes values = pattern(5 * mebibyte, 1);
  commit({"a", "b"}, values);
  store.sync();
  {
    std::vector<std::jthread> threads;
    for (const char* name : {"a", "b", "a", "b"}) {
      threads.emplace_back([&, name] { EXPECT_TRUE(holds(context, store, name, values)); });
    }
  }
  barrier();
  if (!is_writer() && both_ways(context.counters().nccl) == 0)
    EXPECT_EQ(payload(context), 2 * values.size());
  if (context.nodes() == 1 || sum_over_ranks(both_ways(context.counters().nccl)) > 0) return;
  // Where neighbours cannot share memory, MPI carries their copies too.
  const bool by_mpi_alone = sum_over_ranks(context.counters().shared_memory.bytes_received +
                                           context.counters().exported_memory.bytes_received) == 0;
  const std::size_t copies = by_mpi_alone ? context.ranks() - 1 : context.nodes() - 1;
  EXPECT_EQ(sum_over_ranks(network(context.counters()).bytes_received), copies * 2 * values.size());
  if (is_writer() && (!by_mpi_alone || context.ranks() == context.nodes())) {
    EXPECT_EQ(network(context.counters()).bytes_sent, 2 * values.size());
  }
}

TEST_F(LazyReads, TurnToAnotherSourceWhenARelayHasLetGo) {
  NEEDS_RANKS(3);
  const Bytes values = pattern(mebibyte, 1);
  commit({"w"}, values);
  store.sync();
  std::optional<Snapshot> held(is_last() ? std::optional(store.snapshot()) : std::nullopt);
  if (context.rank() == last_rank() - 1) EXPECT_TRUE(holds(context, store, "w", values));
  barrier();
  commit({"w"}, pattern(8, 2));
  store.sync();
  if (held) EXPECT_TRUE(read(held->get("w")) == values);
}

TEST_F(LazyReads, PrefetchManyArraysInFewMessages) {
  const Bytes values = pattern(1000, 1);
  std::vector<std::string> names(2000);
  for (std::size_t i = 0; i < names.size(); ++i) names[i] = std::to_string(i);
  commit(names, values);
  commit({"empty"}, {});
  commit({"left out"}, values);
  store.sync();
  const Snapshot snapshot = store.snapshot();
  const Device device = context.devices().back();
  names.emplace_back("empty");
  const Prefetch prefetch = snapshot.prefetch(names, device);
  EXPECT_TRUE(eventually([&] { return prefetch.done(); }));
  for (const std::string& name : names) ASSERT_TRUE(snapshot.is_resident(name, device));
  EXPECT_EQ(snapshot.is_resident("left out", context.device(0)), is_writer());
  EXPECT_EQ(read(snapshot.get("1999", device)), values);
  EXPECT_EQ(snapshot.get("empty").elements(), 0);
  EXPECT_LE(sum_over_ranks(network(context.counters()).transfers), 8 * (context.ranks() - 1));
}

TEST_F(LazyReads, AreSparedByASyncOfTheStaleArraysAmongSome) {
  const Bytes values = pattern(mebibyte + 1, 1);
  commit({"a", "b", "c"}, values);
  store.hand_over(last_rank());
  commit({"d"}, values);
  store.sync();
  EXPECT_TRUE(holds(context, store, "a", values));
  if (is_last()) store.get("b");
  barrier();
  const std::uint64_t before = both_ways(context.counters().nccl);
  const SyncReport report = store.sync(is_last() ? std::vector<std::string>{"d", "b", "a"}
                                                 : std::vector<std::string>{"a", "b", "d"});
  EXPECT_LE(report.bytes, 2 * values.size());
  if (context.ranks() > 2) EXPECT_EQ(report.arrays, 2);
  if (std::ranges::count(report.transports, "NCCL") > 0)
    EXPECT_EQ(both_ways(context.counters().nccl) - before, report.bytes);
  for (const Device device : context.devices()) {
    for (const char* name : {"b", "d"}) EXPECT_TRUE(store.snapshot().is_resident(name, device));
  }
  EXPECT_TRUE(holds(context, store, "b", values));
  EXPECT_TRUE(holds(context, store, "d", values));
  if (context.rank() != 0) EXPECT_FALSE(store.snapshot().is_resident("c", context.device(0)));
  EXPECT_EQ(store.sync({"a", "b", "d"}).bytes, 0);
}

TEST_F(LazyReads, NeverTearOrGoBackWhileTheWriterRaces) {
  constexpr std::uint8_t commits = 40;
  std::jthread writer([&] {
    for (std::uint8_t version = 1; version <= commits; ++version) {
      commit({"a", "b"}, Bytes(1000 * version, version));
      std::this_thread::sleep_for(1ms);
    }
  });
  for (std::uint64_t seen = 0; seen < commits;) {
    ASSERT_TRUE(store.wait_for(seen + 1, 30s));
    const Snapshot snapshot = store.snapshot();
    ASSERT_GT(snapshot.version(), seen);
    seen = snapshot.version();
    const Bytes expected(1000 * seen, static_cast<std::uint8_t>(seen));
    ASSERT_TRUE(read(snapshot.get("a")) == expected);
    if (is_last()) std::this_thread::sleep_for(5ms);
    ASSERT_TRUE(read(snapshot.get("b", context.devices().back())) == expected);
  }
  EXPECT_FALSE(store.wait_for(commits + 1, 10ms));
}

TEST_F(LazyReads, CrossBetweenTwoStoresAroundCollectives) {
  Store other(context, "other", {.mode = Sync::lazy, .writer = last_rank()});
  Store immediate(context, "immediate");
  for (std::uint64_t round = 1; round <= 4; ++round) {
    const Bytes values = pattern(2 * mebibyte, round);
    commit({"w"}, values);
    if (is_last()) other.set("w", Array::borrow(values));
    ASSERT_TRUE(store.wait_for(round, 30s) && other.wait_for(round, 30s));
    const std::array snapshots{store.snapshot(), other.snapshot()};
    const std::array prefetches{snapshots[0].prefetch(), snapshots[1].prefetch()};
    immediate.broadcast({{"w", Array::borrow(values)}}, round % context.ranks());
    for (const Snapshot& snapshot : snapshots) EXPECT_TRUE(read(snapshot.get("w")) == values);
    barrier();
  }
}

TEST_F(LazyReads, FollowRenamesErasesLoadsAndSaves) {
  const SharedFolder folder;
  const Bytes values = pattern(100'000, 1);
  EXPECT_EQ(
      store.broadcast({{"a", Array::borrow(values)}, {"b", Array::borrow(values)}}, last_rank())
          .arrays,
      2);
  EXPECT_TRUE(holds(context, store, "a", values));
  barrier();
  const std::uint64_t before = payload(context);
  if (is_writer()) {
    Transaction change = store.begin();
    change.rename("a", "c");
    change.erase("b");
    change.set_metadata("step", "7");
    change.commit();
  }
  store.sync();
  EXPECT_TRUE(holds(context, store, "c", values));
  EXPECT_EQ(payload(context), before);
  EXPECT_EQ(store.size(), 1);
  barrier();

  commit({"d"}, values);
  save_all(store, folder / "{rank}");
  Store loaded(context, "loaded", {.mode = Sync::lazy});
  load(loaded, folder / std::to_string(last_rank()));
  EXPECT_EQ(loaded.snapshot().metadata().at("step"), "7");
  const auto copy = folder / ("copy" + std::to_string(context.rank()));
  save(loaded, copy);
  EXPECT_EQ(inspect(copy).arrays, store.list());
  EXPECT_TRUE(holds(context, loaded, "d", values));
}

TEST_F(LazyReads, CountWhatWasNeverFetchedAsSaved) {
  const Bytes values = pattern(100'000, 1);
  for (int version = 0; version < 5; ++version) commit({"a", "b"}, values);
  store.sync();
  EXPECT_EQ(context.counters().bytes_saved_by_laziness, is_writer() ? 0 : 1'000'000);
  store.sync({"a"});
  EXPECT_EQ(context.counters().bytes_saved_by_laziness, is_writer() ? 0 : 900'000);
  store.broadcast({{"c", Array::borrow(values)}}, 0);
  EXPECT_EQ(context.counters().bytes_saved_by_laziness, is_writer() ? 0 : 1'000'000);
}

}  // namespace
}  // namespace repliq::test
