#include <cstdlib>
#include <filesystem>

#include <nccl.h>

#include "gpu/streams.hpp"
#include "sim/control.hpp"

// NCCL is slow to free a communicator, and waits for the GPU as it does. These need the simulator,
// and a job over TCP with one GPU for each rank.
namespace repliq::test {
namespace {

using namespace std::chrono_literals;

class NcclTeardown : public ::testing::Test {
 protected:
  void SetUp() override {
    if (sum_over_ranks(std::filesystem::space("/dev/shm").available < 300 * mebibyte ? 1 : 0) > 0)
      GTEST_SKIP() << "/dev/shm has no room for a second communicator";
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no process dies, so mpirun does no harm.
    setenv("OMPI_MCA_orte_enable_recovery", "1", 1);
    context.emplace(Options{.survive = true});
    store.emplace(*context, "test");
  }
  void TearDown() override {
    sim::heal();
    sim::linger("NCCL teardown", 200ms);
    store.reset();
    context.reset();
    EXPECT_EQ(sim::live_communicators(), 0);
    sim::heal();
  }

  void abort_and_regroup() {
    barrier();
    if (world_rank() == 0) context->abort_step();
    EXPECT_EQ(thrown_by<FatalError>([&] { context->commit_step(); }).code(), ErrorCode::rank_lost);
    context->regroup();
  }
  SyncReport publish() { return store->broadcast({{"w", Array::borrow(values)}}, 0); }

  const Bytes values = pattern(mebibyte, 1);
  std::optional<Context> context;
  std::optional<Store> store;
};

TEST_F(NcclTeardown, HoldsUpNoRegroup) {
  sim::linger("NCCL teardown", 1h);
  abort_and_regroup();
  context->regroup();
  EXPECT_THAT(publish().transports, ElementsAre("NCCL"));
  EXPECT_TRUE(holds(*context, *store, "w", values));
  EXPECT_EQ(sim::live_communicators(), 3);
}

TEST_F(NcclTeardown, IsOverOnceTheContextHasBeenSynchronized) {
  sim::linger("NCCL teardown", 300ms);
  abort_and_regroup();
  context->synchronize();
  EXPECT_EQ(sim::live_communicators(), 1);
}

TEST_F(NcclTeardown, ComesFirstOnAGpuThatIsNearlyFull) {
  sim::set_gpu_bytes(std::size_t{1024} * mebibyte);
  sim::linger("NCCL teardown", 300ms);
  abort_and_regroup();
  EXPECT_EQ(sim::live_communicators(), 1);
  context->regroup();
  EXPECT_EQ(sim::live_communicators(), 1);
}

TEST_F(NcclTeardown, ThatWaitsForAKernelOfALostGroupDoesNotHangTheRank) {
  sim::linger("NCCL teardown", 1h);
  context->regroup();
  publish();
  // Rank 0 launches a kernel that never ends, and is about to record its end as the frees begin.
  std::jthread helper;
  if (world_rank() == 0) {
    sim::fail("NCCL kernel", ncclSuccess);
    sim::linger("cudaEventRecord", 300ms);
    helper = std::jthread([] {
      EXPECT_TRUE(eventually([] { return !sim::has_fault_pending(); }));
      sim::linger("NCCL teardown", 0ms);
    });
  } else {
    helper = std::jthread([&] {
      std::this_thread::sleep_for(3s);
      context->abort_step();
    });
  }
  EXPECT_EQ(thrown_by<FatalError>([&] { publish(); }).code(), ErrorCode::rank_lost);
  helper.join();
  sim::heal();
  context->regroup();
  EXPECT_THAT(publish().transports, ElementsAre("NCCL"));
  EXPECT_TRUE(holds(*context, *store, "w", values));
}

TEST_F(NcclTeardown, LetsNoQueuedBucketWriteAnArrayAfterItsAverageHasThrown) {
  UserStream stream(*context, context->device(0));
  std::vector<NamedArray> arrays;
  for (const char* name : {"first", "second"}) {
    arrays.push_back(
        {name, context->memory().allocate(DType::f32, {5 * mebibyte}, context->device(0),
                                          stream.get(), {.zeroed = true})});
  }
  const Contribution part{WorkingCopy(*context, arrays), 1, stream.get()};
  start_average({part}).wait();
  context->synchronize();

  if (world_rank() == 1) stream.stall(2500ms);
  const std::uint64_t launched = sim::calls("NCCL kernel");
  const std::uint64_t aborted = sim::calls("ncclCommAbort");
  Reduction pending = start_average({part});
  pending.ready("second");
  EXPECT_TRUE(eventually([&] { return sim::calls("NCCL kernel") > launched; }));
  barrier();
  if (world_rank() == 0) context->abort_step();
  EXPECT_TRUE(eventually([&] { return sim::calls("ncclCommAbort") > aborted; }));
  EXPECT_EQ(thrown_by<FatalError>([&] { pending.wait(); }).code(), ErrorCode::rank_lost);
  stream.fill(arrays[1].value, 1);  // The simulator refuses this unless it follows the bucket.
  context->regroup();
  EXPECT_THAT(read_back(*context, arrays[1].value.slice(0, 0, 9), stream.get()), Each(1));
}

}  // namespace
}  // namespace repliq::test
