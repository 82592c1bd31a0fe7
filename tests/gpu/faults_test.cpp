#include <nccl.h>

#include "gpu/streams.hpp"
#include "sim/control.hpp"

// These need the simulator, and a job whose GPUs use NCCL.
namespace repliq::test {
namespace {

using namespace std::chrono_literals;

class SimulatedFaults : public ::testing::Test {
 protected:
  void TearDown() override {
    sim::heal();
    EXPECT_EQ(sim::live_communicators(), 0);
  }
  static bool unlucky() { return world_rank() == last_rank(); }
  SyncReport publish(Store& store, int root = 0) const {
    return store.broadcast({{"w", Array::borrow(values)}}, root);
  }
  static std::vector<Contribution> gradients(const Context& context) {
    std::vector<Contribution> parts;
    for (const Device device : context.devices())
      parts.push_back({{context, device, {{"w", DType::f32, {3}}}}});
    return parts;
  }

  const Bytes values = pattern(3 * mebibyte, 1);
};

// First, while no test has yet touched another GPU.
TEST_F(SimulatedFaults, ACleanRunLeavesNothingAndTouchesOnlyItsOwnGpus) {
  std::set<int> own;
  {
    Context context;
    Store store(context, "test");
    EXPECT_THAT(publish(store).transports, ElementsAre("NCCL"));
    store.verify();
    for (const Device device : context.devices()) own.insert(device.ordinal());
  }
  for (int gpu = 0; gpu < 4; ++gpu) EXPECT_EQ(sim::has_context(gpu), own.contains(gpu)) << gpu;
  EXPECT_EQ(sim::device_bytes_in_use(), 0);
  EXPECT_EQ(sim::live_streams_and_events(), 0);
  EXPECT_EQ(sim::calls("ncclCommAbort"), 0);
  EXPECT_EQ(sim::calls("cudaDeviceSynchronize"), 0);
}

TEST_F(SimulatedFaults, RanksWithDifferentVersionsOfNcclNeverStartIt) {
  if (unlucky()) sim::fail("ncclGetVersion", NCCL_VERSION_CODE + 100);
  Context context;
  EXPECT_EQ(sim::live_communicators(), 0);
  Store store(context, "test");
  EXPECT_THAT(publish(store).transports, Contains("peer copy"));
  EXPECT_TRUE(holds(context, store, "w", values));
}

TEST_F(SimulatedFaults, WhenNcclCannotStartOnOneRankAllStageInstead) {
  for (const std::string step : {"ncclGetUniqueId", "ncclCommInitRankConfig", "NCCL kernel"}) {
    if (step == "ncclGetUniqueId" ? world_rank() == 0 : unlucky()) sim::fail(step, ncclSystemError);
    Context context;
    Store store(context, "test");
    EXPECT_THAT(publish(store).transports, Contains("peer copy")) << step;
    EXPECT_EQ(context.counters().nccl.transfers, 0);
    EXPECT_TRUE(holds(context, store, "w", values));
  }
}

TEST_F(SimulatedFaults, AnNcclErrorInAnAverageLeavesNothingToCommitAndNoStreamStuck) {
  for (const std::string step : {"NCCL kernel", "ncclAllReduce"}) {
    Context context;
    Store store(context, "test");
    std::vector<Contribution> parts = gradients(context);
    if (unlucky()) sim::fail(step, ncclSystemError);
    bool was_queued = false;
    const auto error = thrown_by<FatalError>([&] {
      average(parts);
      was_queued = true;
      read_back<float>(context, parts[0].copy["w"]);
      context.synchronize();
    });
    EXPECT_EQ(error.code(), ErrorCode::transport);
    if (was_queued && context.rank() == 0) {
      EXPECT_THAT(message_of<FatalError>([&] { store.set("w", Array::borrow(values)); }),
                  HasSubstr("computed since may be wrong"));
    }
    // The other rank may hear of the error before it has written anything.
    if (unlucky() || was_queued) EXPECT_FALSE(parts[0].copy.valid());
    parts[0].copy.zero();
    EXPECT_THAT(read_back<float>(context, parts[0].copy["w"]), Each(0));
  }
}

TEST_F(SimulatedFaults, AQueuedAverageNamesTheRankWhoseStreamIsStuck) {
  Context context({.timeout = 2s});
  UserStream stream(context, context.device(0));
  std::vector<Contribution> parts = gradients(context);
  parts[0].stream = stream.get();
  average(parts);
  if (unlucky()) stream.stall(60s);
  average(parts);
  if (!unlucky()) stream.finish();  // It would hang, but for the watchdog.
  EXPECT_THAT(message_of<FatalError>([&] { context.synchronize(); }),
              AllOf(HasSubstr("average timed out"),
                    HasSubstr("rank " + std::to_string(last_rank()) + " has earlier work stuck")));
  EXPECT_THROW(average(parts), FatalError);
  stream.finish();  // NCCL's abort waits for it, and holds up whatever is freed next.
}

TEST_F(SimulatedFaults, AnNcclErrorEndsEveryRanksCallAndKeepsTheOldVersion) {
  for (const char* step : {"NCCL kernel", "ncclBroadcast"}) {
    Context context;
    Store store(context, "test");
    publish(store);
    if (unlucky()) sim::fail(step, ncclSystemError);
    const Bytes next = pattern(values.size(), 2);
    const auto error = thrown_by<FatalError>([&] {
      store.broadcast({{"w", Array::borrow(next)}}, 0);
    });
    EXPECT_EQ(error.code(), ErrorCode::transport);
    EXPECT_THAT(error.what(), AllOf(HasSubstr("failed on rank " + std::to_string(last_rank())),
                                    HasSubstr("unhandled system error")));
    EXPECT_TRUE(holds(context, store, "w", values));
    EXPECT_THROW(store.sync(), FatalError);
    // What the collective was writing is never handed out again.
    EXPECT_GE(replica_stats(context).live_bytes, 2 * values.size());
  }
}

TEST_F(SimulatedFaults, ACollectiveThatNeverEndsMeetsItsDeadline) {
  Context context({.timeout = 1s});
  Store store(context, "test");
  if (unlucky()) sim::fail("NCCL kernel", ncclSuccess);
  const auto error = thrown_by<FatalError>([&] { publish(store); });
  EXPECT_EQ(error.code(), ErrorCode::timeout);
  EXPECT_THAT(error.what(),
              HasSubstr("an NCCL broadcast (array \"w\"): every rank answers, but nothing moves"));
  const DeviceScope scope(context, context.device(0));
  EXPECT_CUDA(cudaDeviceSynchronize());
}

TEST_F(SimulatedFaults, ABroadcastThatBreaksOffLeavesLentArraysInvalid) {
  Context context({.bucket_bytes = mebibyte});
  Store store(context, "test");
  WorkingCopy copy(context, context.device(0), {{"w", DType::u8, {2 * mebibyte}}});
  copy.broadcast(store);
  if (unlucky()) sim::fail("NCCL kernel", ncclSystemError, 4);
  EXPECT_THROW(copy.broadcast(store), FatalError);
  EXPECT_EQ(copy.valid(), context.rank() == 0);
  EXPECT_EQ(copy.pull(store.snapshot()), 1);
  EXPECT_TRUE(copy.valid());
}

TEST_F(SimulatedFaults, AMulticastThatBreaksOffSpoilsOnlyItsTarget) {
  Context context({.bucket_bytes = mebibyte});
  std::vector<Contribution> parts;
  for (const Device device : context.devices())
    parts.push_back({{context, device, {{"w", DType::u8, {std::ssize(values)}}}}});
  const WorkingCopy& copy = parts[0].copy;
  if (!unlucky()) context.memory().copy(copy["w"], Array::borrow(values));
  if (unlucky()) sim::fail("NCCL kernel", ncclSystemError, 1);
  Multicast pending =
      start_multicast(parts, unlucky() ? MulticastRole::target : MulticastRole::source);
  EXPECT_THAT(message_of<FatalError>([&] { pending.wait(); }), HasSubstr("unhandled system error"));
  EXPECT_EQ(copy.valid(), !unlucky());
  if (!unlucky()) EXPECT_TRUE(read_back(context, copy["w"]) == values);
}

TEST_F(SimulatedFaults, AThreadThatIsStuckInTheDriverDoesNotStopTheDeadline) {
  const SharedFolder folder;
  Context context({.timeout = 1s, .bucket_bytes = mebibyte});
  Store store(context, "test");
  publish(store);
  save_all(store, folder / "w");
  std::jthread stuck;
  // Freeing waits for the GPU, and so for the kernel that never ends.
  Allocator pinned = context.memory().allocator(context.device(0), MemoryKind::pinned);
  pinned.deallocate(pinned.allocate(64 * mebibyte));
  if (world_rank() == 0) sim::fail("NCCL kernel", ncclSuccess);
  int reports = 0;
  const auto trim_once = [&](std::size_t, std::size_t) {
    if (++reports != 2) return;
    stuck = std::jthread([&] { pinned.trim(); });
    std::this_thread::sleep_for(200ms);
  };
  EXPECT_EQ(thrown_by<FatalError>([&] {
              load(store, folder / "w",
                   {.progress = trim_once, .on_devices = true, .striped = false});
            }).code(),
            ErrorCode::timeout);
}

TEST_F(SimulatedFaults, AFreeThatHoldsUpTheCallersOwnThreadDoesNotStopTheDeadline) {
  Context context({.timeout = 2s, .bucket_bytes = 256 * kibibyte});
  Store store(context, "test");
  publish(store);
  const DeviceScope scope(context, context.device(0));
  void* memory = nullptr;
  EXPECT_CUDA(cudaMalloc(&memory, 1));
  // The free begins between two launches, of which the first never ends.
  const std::uint64_t launched = sim::calls("NCCL kernel") + context.devices().size();
  sim::fail_always("NCCL kernel", ncclSuccess);
  sim::linger("ncclBroadcast", 100ms);
  sim::start_collecting_violations();  // A late free would meet a launch.
  std::jthread freeing([&] {
    const DeviceScope same_gpu(context, context.device(0));
    EXPECT_TRUE(eventually([&] { return sim::calls("NCCL kernel") >= launched; }));
    EXPECT_CUDA(cudaFree(memory));
  });
  EXPECT_EQ(thrown_by<FatalError>([&] { publish(store); }).code(), ErrorCode::timeout);
  freeing.join();
  EXPECT_THAT(sim::stop_collecting_violations(), Each(HasSubstr("half launched")));
}

TEST_F(SimulatedFaults, ARankThatIsSlowButMakesProgressIsNotTakenForStuck) {
  Context context({.timeout = 2s, .bucket_bytes = 256 * kibibyte});
  std::vector<ArrayInfo> arrays(100, {"", DType::f32, {16'384}});
  for (std::size_t index = 0; index < arrays.size(); ++index)
    arrays[index].name = std::to_string(index);
  std::vector<Contribution> parts;
  for (const Device device : context.devices()) parts.push_back({{context, device, arrays}});
  for (const auto pause : {0ms, 32ms}) {
    Reduction pending = start_average(parts);
    for (std::size_t index = arrays.size(); index-- > 0;) {
      if (unlucky()) std::this_thread::sleep_for(pause);
      pending.ready(arrays[index].name);
    }
    pending.wait();
    context.synchronize();
  }
  EXPECT_TRUE(parts[0].copy.valid());
}

TEST_F(SimulatedFaults, AFreshReadMakesNoCudaCallAndAFetchFollowsTheWritersStream) {
  Context context;
  Store store(context, "test", {.mode = Sync::lazy});
  UserStream producer(context, context.devices().back());
  const Array source =
      context.memory().allocate(DType::u8, {mebibyte}, context.devices().back(), producer.get());
  producer.stall(100ms);
  producer.fill(source, 7);
  if (context.rank() == 0) store.set("w", source, producer.get());
  store.sync();
  EXPECT_TRUE(holds(context, store, "w", Bytes(mebibyte, 7)));
  store.sync();
  const std::uint64_t before = sim::calls();
  for (const Device device : context.devices()) store.get("w", device);
  EXPECT_EQ(sim::calls(), before);
}

TEST_F(SimulatedFaults, AGpuThatFailsDuringAFetchFailsItsReader) {
  Context context({.timeout = 2s});
  Store store(context, "test", {.mode = Sync::lazy});
  publish(store);
  if (unlucky()) {
    sim::fail("cudaMemcpyAsync", cudaErrorIllegalAddress);
    EXPECT_THAT(message_of<FatalError>([&] { store.get("w"); }),
                HasSubstr("illegal memory access"));
  }
  EXPECT_THAT(message_of<FatalError>([&] { store.sync(); }), HasSubstr("a fetch failed on rank 1"));
  sim::heal();
}

TEST_F(SimulatedFaults, AReceiveWhoseSenderWasAbortedIsNotTakenForTheArray) {
  Context context({.timeout = 1s, .nccl_fetch = true});
  if (context.nodes() == 1) GTEST_SKIP() << "only a fetch between hosts uses NCCL";
  Store store(context, "test", {.mode = Sync::lazy});
  if (context.rank() == 0) sim::fail("NCCL kernel", ncclSystemError);
  publish(store);
  if (unlucky()) EXPECT_THROW(store.get("w"), FatalError);
  EXPECT_THROW(store.sync(), FatalError);
}

TEST_F(SimulatedFaults, AReceiveThatNeverEndsIsAbortedAtItsDeadline) {
  Context context({.timeout = 1s, .nccl_fetch = true});
  if (context.nodes() == 1) GTEST_SKIP() << "only a fetch between hosts uses NCCL";
  Store store(context, "test", {.mode = Sync::lazy});
  if (unlucky()) sim::fail("NCCL kernel", ncclSuccess);
  publish(store);
  if (unlucky())
    EXPECT_EQ(thrown_by<FatalError>([&] { store.get("w"); }).code(), ErrorCode::timeout);
  EXPECT_THROW(store.sync(), FatalError);
  const DeviceScope scope(context, context.device(0));
  EXPECT_CUDA(cudaDeviceSynchronize());
}

TEST_F(SimulatedFaults, AReceiveThatAFreeHoldsUpDoesNotHangTheEndOfItsContext) {
  std::jthread freeing;
  Context context({.timeout = 1s, .nccl_fetch = true});
  if (context.nodes() == 1) GTEST_SKIP() << "only a fetch between hosts uses NCCL";
  Store store(context, "test", {.mode = Sync::lazy});
  publish(store);
  if (unlucky()) {
    void* memory = nullptr;
    EXPECT_CUDA(cudaMalloc(&memory, 1));
    sim::fail("NCCL kernel", ncclSuccess);
    sim::linger("cudaEventRecord", 100ms);
    freeing = std::jthread([memory] {
      EXPECT_TRUE(eventually([] { return !sim::has_fault_pending(); }));
      EXPECT_CUDA(cudaFree(memory));
    });
    EXPECT_THROW(store.get("w"), FatalError);
  }
  EXPECT_THROW(store.sync(), FatalError);
}

TEST_F(SimulatedFaults, AWriterWithNoMemoryToFindADeltaSendsTheArrayWhole) {
  // Two versions and their digests fit in the limit, and the scratch for a delta does not.
  Bytes next = pattern(8 * mebibyte - mebibyte / 32, 1);
  for (const std::size_t limit : {unlimited, std::size_t{16} * mebibyte}) {
    Context context({.deltas = Deltas::always, .memory_limit = unlucky() ? unlimited : limit});
    Store store(context, "test", {.mode = Sync::lazy});
    for (int version = 0; version < 2; ++version) {
      ++next[5];
      store.broadcast({{"w", Array::borrow(next)}}, 0);
      if (unlucky()) EXPECT_TRUE(read_back(context, store.get("w")) == next);
      store.sync();
    }
    if (unlucky()) EXPECT_EQ(context.counters().bytes_saved_by_deltas > 0, limit == unlimited);
  }
}

TEST_F(SimulatedFaults, AFailedAllocationOrUploadIsAgreedAndCanBeRetried) {
  Context context;
  Store store(context, "test");
  if (unlucky()) sim::fail("cuMemSetAccess", cudaErrorUnknown);
  EXPECT_EQ(thrown_by<AgreedError>([&] { publish(store); }).code(), ErrorCode::device);
  if (unlucky()) sim::fail("cudaMemcpyAsync", cudaErrorInvalidValue, 1);
  EXPECT_THAT(message_of<AgreedError>([&] { publish(store, last_rank()); }),
              HasSubstr("cudaMemcpyAsync failed"));
  EXPECT_EQ(store.version(), 0);
  EXPECT_CUDA(cudaGetLastError());
  publish(store);
  EXPECT_TRUE(holds(context, store, "w", values));
}

TEST_F(SimulatedFaults, AFailedPeerCopyLeavesTheTransactionOpen) {
  Context context;
  Store store(context, "test");
  if (context.rank() == 0) {
    Transaction change = store.begin();
    change.set("w", Array::borrow(values));
    sim::fail("cudaMemcpyPeerAsync", cudaErrorInvalidValue);
    EXPECT_EQ(thrown_by([&] { change.commit(); }).code(), ErrorCode::device);
    EXPECT_EQ(store.version(), 0);
    change.commit();
  }
  store.sync();
  EXPECT_TRUE(holds(context, store, "w", values));
}

TEST_F(SimulatedFaults, AFaultedGpuFailsEveryRankAndTeardownReturns) {
  Context context;
  Store store(context, "test");
  publish(store);
  if (unlucky()) sim::fail("cudaEventQuery", cudaErrorIllegalAddress);
  EXPECT_THAT(message_of([&] { publish(store); }), HasSubstr("illegal memory access"));
  EXPECT_EQ(store.version(), 1);
}

TEST_F(SimulatedFaults, AnotherThreadsAllocationsStayOutOfALaunch) {
  Context context({.bucket_bytes = 64 * kibibyte});
  Store store(context, "test");
  const std::jthread churn([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      context.memory().allocate(DType::u8, {4 * mebibyte}, context.device(0));
      context.memory().purge();
    }
  });
  const std::uint64_t before = sim::calls("cuMemUnmap");
  for (int round = 0; round < 3; ++round) publish(store);
  EXPECT_GT(sim::calls("cuMemUnmap"), before);
  EXPECT_TRUE(holds(context, store, "w", values));
}

}  // namespace
}  // namespace repliq::test
