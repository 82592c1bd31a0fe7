#include <csignal>
#include <filesystem>
#include <fstream>
#include <optional>

#include "lazy/fixture.hpp"

namespace repliq::test {
namespace {

using LazyFaults = LazyTest;

TEST_F(LazyFaults, NameTheWriterAndAnUnknownArray) {
  const Bytes values{1};
  commit({"w"}, values);
  store.sync();
  if (!is_writer()) {
    EXPECT_THAT(message_of([&] { store.set("w", Array::borrow(values)); }),
                HasSubstr("its writer is rank 0"));
  }
  const std::string unknown = "there is no array \"x\" in version 1 of store \"test\"";
  EXPECT_EQ(message_of([&] { store.get("x"); }), unknown);
  EXPECT_EQ(message_of([&] { store.snapshot().prefetch({"w", "x"}); }), unknown);
  EXPECT_EQ(message_of<AgreedError>([&] { store.sync({"w", "x"}); }), unknown);
  EXPECT_THAT(message_of<AgreedError>([&] { Store(context, "s", {.pin_limit = 1}); }),
              HasSubstr("needs lazy mode"));
  EXPECT_TRUE(holds(context, store, "w", values));
}

TEST_F(LazyFaults, ShowRanksThatDisagree) {
  NEEDS_RANKS(2);
  const Bytes values(4);
  commit({"a", "b"}, values);
  EXPECT_THAT(message_of<AgreedError>([&] { store.sync({is_last() ? "a" : "b"}); }),
              AllOf(HasSubstr("in sync of [\"a\"]"), HasSubstr("in sync of [\"b\"]")));
  EXPECT_THAT(message_of<AgreedError>(
                  [&] { Store(context, "s", {.mode = is_last() ? Sync::lazy : Sync::immediate}); }),
              HasSubstr("the making of lazy store"));
  const Array mine = Array::borrow(values).slice(0, 0, is_last() ? 4 : 3);
  EXPECT_THAT(message_of<AgreedError>([&] {
                store.broadcast({{"a", mine}}, last_rank());
              }),
              HasSubstr("is U8[3] here"));
  EXPECT_EQ(std::pair(store.version(), store.writer()), std::pair(1UL, 0));
  barrier();
  commit({"c"}, values);
  EXPECT_TRUE(store.wait_for(2, 30s));
}

/// A process's threads run on for a while after SIGSTOP, so this waits until all have stopped.
void freeze(pid_t process) {
  kill(process, SIGSTOP);
  const auto has_stopped = [](const std::filesystem::directory_entry& thread) {
    std::string status;
    std::getline(std::ifstream(thread.path() / "stat"), status);
    return status.empty() || status.find(") T ") != std::string::npos;
  };
  const std::string threads = "/proc/" + std::to_string(process) + "/task";
  EXPECT_TRUE(eventually(
      [&] { return std::all_of(std::filesystem::directory_iterator(threads), {}, has_stopped); }));
}

/// Stops a rank, threads and all, while the last rank runs `action`.
void while_frozen(int rank, const std::function<void()>& action) {
  pid_t process = getpid();
  MPI_Bcast(&process, sizeof process, MPI_BYTE, rank, MPI_COMM_WORLD);
  barrier();
  if (world_rank() == last_rank()) {
    freeze(process);
    const std::shared_ptr<void> thaw(nullptr, [&](void*) { kill(process, SIGCONT); });
    action();
  }
  barrier();
}

TEST(FrozenRanks, AWriterGivesItsReaderAnErrorAtTheDeadline) {
  NEEDS_RANKS(2);
  Context context({.timeout = 1500ms});
  Store store(context, "test", {.mode = Sync::lazy});
  Store own(context, "own", {.mode = Sync::lazy, .writer = last_rank()});
  const Bytes old = pattern(mebibyte, 1);
  store.broadcast({{"w", Array::borrow(old)}}, 0);
  const Snapshot held = store.snapshot();
  held.prefetch().wait();
  store.broadcast({{"w", Array::borrow(old).slice(0, 0, 9)}}, 0);
  while_frozen(0, [&] {
    const auto error = thrown_by<FatalError>([&] { store.get("w"); });
    EXPECT_EQ(error.code(), ErrorCode::timeout);
    EXPECT_THAT(error.what(), HasSubstr("waiting for array \"w\": no answer from rank 0 (on "));
    EXPECT_TRUE(read_back(context, held.get("w")) == old);
    EXPECT_THROW(store.get("w"), FatalError);
    EXPECT_THROW(own.set("w", Array::borrow(old)), FatalError);
  });
  EXPECT_THAT(message_of<FatalError>([&] { store.sync(); }), HasSubstr("no answer from rank 0"));
}

TEST(FrozenRanks, SevenThatPinNothingCostTheWriterFiveCopies) {
  NEEDS_RANKS(8);
  Context context;
  Store store(context, "test", {.mode = Sync::lazy});
  const std::vector<std::string> processes = context.all_gather(std::to_string(getpid()));
  constexpr std::uint64_t last_version = 7 * 3;
  if (context.rank() == 0) {
    for (std::uint64_t version = 1; version <= last_version; ++version) {
      const Bytes values = pattern(mebibyte, version);
      store.set("w", Array::borrow(values));
      EXPECT_LE(replica_stats(context).live_bytes, 5 * mebibyte) << "version " << version;
      std::this_thread::sleep_for(version % 3 == 1 ? 300ms : 10ms);
      if (version % 3 == 1) freeze(std::stoi(processes[version / 3 + 1]));
    }
    for (const std::string& process : processes) kill(std::stoi(process), SIGCONT);
  }
  ASSERT_TRUE(store.wait_for(last_version, 60s));
  EXPECT_TRUE(holds(context, store, "w", pattern(mebibyte, last_version)));
  barrier();
}

TEST(FrozenRanks, AWriterIsMissedByAReaderThatWaitsForAVersion) {
  NEEDS_RANKS(2);
  Context context({.timeout = 1500ms});
  const Store store(context, "test", {.mode = Sync::lazy});
  EXPECT_FALSE(store.wait_for(1, 1800ms));  // One that is only idle is not.
  while_frozen(0, [&] {
    const auto error =
        thrown_by<FatalError>([&] { eventually([&] { return store.wait_for(1, 5ms); }); });
    EXPECT_THAT(error.what(), HasSubstr("no answer from its writer, rank 0 (on "));
  });
}

TEST(FailedWriters, AreHeardOfByReadersThatMakeNoCollectiveCall) {
  NEEDS_RANKS(2);
  std::atomic<bool> stop = false;
  std::optional<Context> context(std::in_place, Options{.interrupt = [&] { return stop.load(); }});
  Store store(*context, "test", {.mode = Sync::lazy});
  barrier();
  if (world_rank() == 0) {
    stop = true;
    EXPECT_THROW(store.sync(), FatalError);
    context.reset();
  } else {
    EXPECT_TRUE(eventually([&] { return context->failed(); }));
    EXPECT_THAT(message_of<FatalError>([&] { store.wait_for(1, 30s); }),
                HasSubstr("was interrupted on rank 0"));
    WorkingCopy copy = store.checkout(context->device(0));
    EXPECT_THROW(copy.pull(store), FatalError);
    EXPECT_EQ(copy.pull(store.snapshot()), 0);
  }
  barrier();
}

TEST(FrozenRanks, AReaderDoesNotBlameItsWriterForAPauseOfBoth) {
  NEEDS_RANKS(2);
  Context context({.timeout = 1s});
  Store store(context, "test", {.mode = Sync::lazy});
  const Bytes values = pattern(100, 1);
  store.broadcast({{"w", Array::borrow(values)}}, 0);
  std::optional<Prefetch> prefetch;
  while_frozen(0, [&] {
    prefetch = store.snapshot().prefetch();
    std::this_thread::sleep_for(50ms);
    // NOLINTNEXTLINE(concurrency-mt-unsafe)
    EXPECT_EQ(std::system("kill -STOP $PPID; sleep 1.2; kill -CONT $PPID"), 0);
    std::this_thread::sleep_for(50ms);
  });
  if (prefetch) prefetch->wait();
  EXPECT_TRUE(holds(context, store, "w", values));
}

TEST(FrozenRanks, ARelayIsPassedOver) {
  NEEDS_RANKS(3);
  Context context({.timeout = 2s});
  Store store(context, "test", {.mode = Sync::lazy});
  const Bytes values = pattern(3 * mebibyte, 1);
  store.broadcast({{"w", Array::borrow(values)}}, 0);
  if (context.rank() == last_rank() - 1) store.get("w");
  while_frozen(last_rank() - 1, [&] { EXPECT_TRUE(holds(context, store, "w", values)); });
  EXPECT_THAT(store.verify().mismatches, IsEmpty());
}

TEST(FrozenRanks, AReaderStopsNoWriterAndHoldsBackTwoVersions) {
  NEEDS_RANKS(2);
  Context context({.deltas = Deltas::off});
  Store store(context, "test", {.mode = Sync::lazy, .writer = last_rank(), .pin_limit = 0});
  const Bytes values(mebibyte);
  store.broadcast({{"w", Array::borrow(values)}}, last_rank());
  while_frozen(0, [&] {
    for (int commit = 0; commit < 30; ++commit) store.set("w", Array::borrow(values));
    EXPECT_TRUE(eventually([&] { return replica_stats(context).live_bytes <= 3 * values.size(); }));
  });
  EXPECT_TRUE(store.wait_for(31, 30s));
}

TEST(LazyMemory, ARankThatLacksItFailsAloneAndCanTryAgain) {
  NEEDS_RANKS(2);
  Context context(
      {.shared_memory = false, .memory_limit = world_rank() == 0 ? unlimited : 16 * mebibyte});
  Store store(context, "test", {.mode = Sync::lazy});
  const Bytes values = pattern(10 * mebibyte, 1);
  const Bytes others = pattern(10 * mebibyte, 2);
  store.broadcast({{"a", Array::borrow(others)}, {"b", Array::borrow(values)}}, 0);
  store.get("a");
  if (context.rank() != 0) EXPECT_THROW(store.get("b"), OutOfMemory);
  EXPECT_EQ(thrown_by<AgreedError>([&] { store.sync({"b"}); }).code(), ErrorCode::out_of_memory);
  if (context.rank() == 0) store.erase("a");
  store.sync();
  EXPECT_TRUE(
      eventually([&] { return context.rank() == 0 || replica_stats(context).live_bytes == 0; }));
  EXPECT_TRUE(read_back(context, store.get("b")) == values);
}

TEST(LazyShutdown, WaitsPastTheTimeoutForAReaderThatIsFetching) {
  NEEDS_RANKS(2);
  Context context({.timeout = 1s});
  Store store(context, "test", {.mode = Sync::lazy});
  const Bytes values = pattern(100, 1);
  std::vector<NamedArray> arrays(15);
  for (int i = 0; i < 15; ++i) arrays[i] = {std::to_string(i), Array::borrow(values)};
  store.broadcast(arrays, 0);
  if (context.rank() != last_rank()) return;
  for (const NamedArray& array : arrays) {
    std::this_thread::sleep_for(100ms);
    EXPECT_TRUE(holds(context, store, array.name, values));
  }
}

TEST(LazyShutdown, IsCleanWithFetchesInFlight) {
  const Bytes values = pattern(4 * mebibyte, 1);
  for (const auto head_start : {0ms, 3ms}) {
    std::optional<Context> context(
        std::in_place, Options{.chunk_bytes = 64 * kibibyte, .bucket_bytes = 256 * kibibyte});
    Store store(*context, "test", {.mode = Sync::lazy});
    std::vector<NamedArray> arrays;
    for (const char* name : {"kept", "b", "c", "d", "unasked"})
      arrays.push_back({name, context->memory().clone(Array::borrow(values), {})});  // Not tied.
    store.broadcast(arrays, 0);
    const Array kept = store.get("kept");
    const Prefetch prefetch = store.snapshot().prefetch({"b", "c", "d"});
    std::this_thread::sleep_for(head_start);
    context.reset();

    try {
      EXPECT_TRUE(prefetch.done());
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("the context has been destroyed"));
    }
    EXPECT_EQ(store.get("kept").data(), kept.data());
    if (world_rank() != 0)
      EXPECT_THAT(message_of([&] { store.get("unasked"); }), HasSubstr("has been destroyed"));
  }
}

}  // namespace
}  // namespace repliq::test
