#include <thread>

#include "support/job.hpp"

namespace repliq::test {
namespace {

using namespace std::chrono_literals;
using AgreedErrors = JobTest;

/// Runs `action`, and checks that every rank got the same AgreedError.
AgreedError agreed(const std::function<void()>& action) {
  AgreedError error = thrown_by<AgreedError>(action);
  const std::uint64_t hash = std::hash<std::string>()(error.what());
  EXPECT_EQ(sum_over_ranks(hash), hash * world_size()) << error.what();
  return error;
}

TEST_F(AgreedErrors, NameTheArrayAndBothShapes) {
  NEEDS_RANKS(2);
  const Floats values(409'600, 1);
  const Array whole = Array::borrow(values);
  DeviceLocalArray array = store.array("w");
  const AgreedError shorter =
      agreed([&] { array.broadcast(context.rank() == 1 ? whole.slice(0, 0, 409'598) : whole); });
  EXPECT_STREQ(shorter.what(),
               "rank 1: array \"w\" is F32[409598] here, but F32[409600] on the root, rank 0");
  EXPECT_EQ(shorter.code(), ErrorCode::mismatch);
  EXPECT_THAT(shorter.ranks(), ElementsAre(1));

  const Array as_ints = Array::borrow(values.data(), DType::i32, whole.shape());
  EXPECT_THAT(agreed([&] { array.broadcast(context.rank() == 1 ? as_ints : whole); }).what(),
              HasSubstr("is I32[409600] here, but F32[409600]"));
  EXPECT_EQ(network(context.counters()).bytes_sent + both_ways(context.counters().nccl), 0);
  EXPECT_EQ(store.version(), 0);

  array.broadcast(whole);
  EXPECT_TRUE(holds("w", values));
}

TEST_F(AgreedErrors, ShowEachRanksCallWhenTheyDiffer) {
  NEEDS_RANKS(2);
  const Floats values{1};
  const bool stray = context.rank() == last_rank();
  const AgreedError swapped =
      agreed([&] { store.array(stray ? "b" : "a").broadcast(Array::borrow(values)); });
  EXPECT_THAT(swapped.what(),
              AllOf(HasSubstr("in broadcast of \"a\" from rank 0 on store \"test\""),
                    HasSubstr("in broadcast of \"b\"")));
  EXPECT_THAT(swapped.ranks(), ElementsAre(last_rank()));

  Store namesake(context, "test");
  EXPECT_THAT(agreed([&] { (stray ? namesake : store).sync(); }).what(), HasSubstr("(#2)"));
  EXPECT_THAT(agreed([&] { store.broadcast({}, stray ? 1 : 0); }).what(), HasSubstr("from rank 1"));
  EXPECT_THAT(agreed([&] { stray ? store.hand_over(0) : void(Store(context, "new")); }).what(),
              HasSubstr("the making of store \"new\""));
  EXPECT_EQ(store.broadcast({}, 0).version, 1);
}

TEST_F(AgreedErrors, RefuseARankThatIsNotInTheJob) {
  EXPECT_THAT(agreed([&] { store.broadcast({}, context.ranks()); }).what(),
              ::testing::StartsWith("the root cannot be rank"));
  EXPECT_EQ(agreed([&] { store.hand_over(-1); }).code(), ErrorCode::invalid_argument);
  EXPECT_THAT(agreed([&] { Store(context, "x", {.writer = 99}); }).what(), HasSubstr("rank 99"));
  EXPECT_EQ(store.writer(), 0);
}

TEST(StartUp, OneRanksBadOptionFailsAllOfThem) {
  Options options;
  if (world_rank() == last_rank()) options.devices = "tpu:0";
  const AgreedError error = agreed([&] { const Context context(options); });
  EXPECT_THAT(error.what(), HasSubstr("unknown device \"tpu:0\""));
  EXPECT_THAT(error.ranks(), ElementsAre(last_rank()));
  EXPECT_EQ(Context().ranks(), world_size());
}

TEST(OutOfMemoryOnOneRank, FailsAllOfThemAndARetryWorks) {
  for (const int root : {0, last_rank()}) {
    Options options{.shared_memory = false, .threads = 1};
    if (world_rank() == last_rank()) options.memory_limit = 16 * mebibyte;
    Context context(options);
    Store store(context, "test");
    const Bytes values = pattern(10 * mebibyte, 1);
    store.broadcast({{"a", Array::borrow(values)}}, root);

    const AgreedError error = agreed([&] {
      store.broadcast({{"b", Array::borrow(values)}}, root);
    });
    EXPECT_EQ(error.code(), ErrorCode::out_of_memory);
    EXPECT_THAT(error.ranks(), ElementsAre(last_rank()));
    EXPECT_THAT(error.what(), HasSubstr("asked for 10.0 MiB with 10.0 MiB live"));
    EXPECT_EQ(store.version(), 1);
    EXPECT_TRUE(holds(context, store, "a", values));

    if (context.rank() == root) store.erase("a");
    store.sync();
    store.broadcast({{"b", Array::borrow(values)}}, root);
    EXPECT_TRUE(holds(context, store, "b", values));
  }
}

TEST(Deadlines, AnAbsentRankIsNamedAndReplicasSurvive) {
  NEEDS_RANKS(2);
  const SharedFolder folder;
  Context context({.timeout = 1500ms});
  Store store(context, "test");
  const Floats values{1, 2};
  store.broadcast({{"w", Array::borrow(values)}}, last_rank());

  const std::string culprit = "no answer from rank " + std::to_string(last_rank()) + " (on ";
  if (context.rank() != last_rank()) {
    const auto error = thrown_by<FatalError>([&] { store.sync(); });
    EXPECT_EQ(error.code(), ErrorCode::timeout);
    EXPECT_THAT(error.what(), AllOf(HasSubstr("sync on store \"test\""), HasSubstr(culprit)));
    EXPECT_TRUE(context.failed());
  }
  barrier();
  EXPECT_THAT(message_of<FatalError>([&] { store.verify(); }), HasSubstr(culprit));
  EXPECT_TRUE(holds(context, store, "w", values));
  const auto path = folder / std::to_string(context.rank());
  save(store, path);
  EXPECT_EQ(inspect(path).arrays, store.list());
}

TEST(Interrupts, EndALocalWaitAloneAndACollectiveOneEverywhere) {
  std::atomic<bool> stop = false;
  Context context({.interrupt = [&] { return stop.load(); }});
  Store store(context, "test");
  stop = world_rank() == 0;
  if (stop) {
    EXPECT_EQ(thrown_by([&] { store.wait_for(1, 1h); }).code(), ErrorCode::interrupted);
    EXPECT_FALSE(context.failed());
  }
  if (world_size() == 1) stop = false;
  NEEDS_RANKS(2);
  if (!stop) barrier();
  // Rank 0 may have done its part of the first call before it was interrupted.
  const auto error = thrown_by<FatalError>([&] {
    store.sync();
    store.sync();
  });
  EXPECT_EQ(error.code(), ErrorCode::interrupted);
  EXPECT_THAT(error.what(), HasSubstr("was interrupted on rank 0"));
  if (stop) barrier();
}

TEST(Deadlines, ARootThatKeepsWorkingMayTakeLongerThanTheTimeout) {
  NEEDS_RANKS(2);
  if (world_size() > 3) GTEST_SKIP() << "it is slow, and three ranks show it";
  const SharedFolder folder;
  Context context({.timeout = 1500ms});
  Store store(context, "test");
  const Floats values{1};
  std::vector<NamedArray> arrays;
  arrays.reserve(16);
  for (int i = 0; i < 16; ++i) arrays.push_back({std::to_string(i), Array::borrow(values)});
  store.broadcast(arrays, 0);
  save_all(store, folder / "slow", {.progress = [&](std::size_t, std::size_t) {
             if (context.rank() == 0) std::this_thread::sleep_for(150ms);
           }});
  EXPECT_FALSE(context.failed());
}

TEST(Deadlines, ARootMayBeSilentForMostOfTheTimeoutAtATime) {
  NEEDS_RANKS(2);
  if (world_size() > 2) GTEST_SKIP() << "it is slow, and two ranks show it";
  const SharedFolder folder;
  Context context({.timeout = 2s});
  Store store(context, "test");
  const Floats values{1};
  store.broadcast({{"a", Array::borrow(values)}, {"b", Array::borrow(values)}}, 0);
  auto pause = 900ms;
  save_all(store, folder / "slow", {.progress = [&](std::size_t, std::size_t) {
             if (context.rank() == 0) std::this_thread::sleep_for(std::exchange(pause, 1500ms));
           }});
  EXPECT_FALSE(context.failed());
}

TEST_F(AgreedErrors, RefuseACommitFromInsideALoadButNotASave) {
  const SharedFolder folder;
  const Floats values{1};
  store.broadcast({{"w", Array::borrow(values)}}, 0);
  const auto commit = [&](std::size_t, std::size_t) {
    if (is_writer()) store.set("step", Array::borrow(values));
  };
  save_all(store, folder / "{rank}", {.progress = commit});
  store.sync();
  EXPECT_TRUE(holds("step", values));
  EXPECT_THAT(agreed([&] { load(store, folder / "0", {.progress = commit}); }).what(),
              HasSubstr("cannot commit to store \"test\" from inside a collective call"));
}

TEST(Teardown, LeavesAStoreReadableAndRefusesChanges) {
  std::optional<Context> context(std::in_place);
  Store store(*context, "test");
  const Floats values{1};
  store.broadcast({{"w", Array::borrow(values)}}, 0);
  std::optional<Transaction> begun;
  if (world_rank() == 0) begun = store.begin();
  context.reset();
  EXPECT_THAT(message_of([&] { store.set("w", Array::borrow(values)); }), HasSubstr("destroyed"));
  if (begun) EXPECT_THAT(message_of([&] { begun->commit(); }), HasSubstr("destroyed"));
  EXPECT_EQ(store.get("w").bytes(), 4);
}

TEST(Teardown, ARankThatLeavesEarlyIsNamed) {
  NEEDS_RANKS(2);
  Context context;
  Store store(context, "test");
  if (context.rank() == last_rank()) return;
  EXPECT_THAT(message_of<AgreedError>([&] { store.sync(); }),
              HasSubstr("rank " + std::to_string(last_rank()) + " in the context's destructor"));
}

}  // namespace
}  // namespace repliq::test
