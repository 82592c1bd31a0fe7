#include <deque>

#include "gpu/streams.hpp"

// These run on the simulator and on hardware.
namespace repliq::test {
namespace {

using namespace std::chrono_literals;
using WorkingCopyOrder = GpuTest;

TEST_F(WorkingCopyOrder, APullAndACommitFollowTheirStreamWithoutBlocking) {
  warm_caches();
  if (!is_writer()) return;
  store.set("w", on(last_device(), Bytes(size, 1)));
  WorkingCopy params = store.checkout(last_device());
  const Snapshot ones = store.snapshot();
  UserStream stream(context, last_device());
  stream.stall();
  stream.fill(params["w"], 7);
  params.commit(store, stream.get());
  params.pull(ones, stream.get());
  EXPECT_TRUE(stream.stalled());
  stream.finish();
  EXPECT_TRUE(holds("w", Bytes(size, 7)));
  EXPECT_TRUE(read_back(context, params["w"]) == Bytes(size, 1));
}

TEST_F(WorkingCopyOrder, AnAverageTakesItsPlaceOnEachStream) {
  warm_caches();
  std::deque<UserStream> streams;
  std::vector<Contribution> parts;
  for (const Device device : context.devices()) {
    parts.push_back({{context, device, {{"w", DType::f32, {size}}}},
                     1,
                     streams.emplace_back(context, device).get()});
  }
  for (const bool in_background : {false, true}) {
    for (std::size_t device = 0; device < parts.size(); ++device) {
      streams[device].stall(50ms);
      context.memory().fill(parts[device].copy["w"], in_background ? 2 : 4, parts[device].stream);
    }
    if (in_background) {
      Reduction pending = start_average(parts);
      pending.ready("w");
      pending.wait();
    } else {
      average(parts);
    }
    EXPECT_TRUE(read_back<float>(context, parts.back().copy["w"], parts.back().stream) ==
                Floats(size, in_background ? 2 : 4));
  }
}

TEST_F(WorkingCopyOrder, AMulticastComesAfterTheWorkOnEachRanksStream) {
  NEEDS_RANKS(2);
  warm_caches();
  std::deque<UserStream> streams;
  std::vector<Contribution> parts;
  for (const Device device : context.devices())
    parts.push_back(
        {{context, {{"w", buffer(device)}}}, 1, streams.emplace_back(context, device).get()});
  for (const int late_rank : {0, 1}) {
    for (std::size_t device = 0; device < parts.size(); ++device) {
      if (context.rank() == late_rank) streams[device].stall(100ms);
      streams[device].fill(parts[device].copy["w"], 10 * context.rank() + late_rank + 1);
    }
    start_multicast(parts, is_writer() ? MulticastRole::source : MulticastRole::target).wait();
    for (UserStream& stream : streams) stream.finish();
    EXPECT_TRUE(read_back(context, parts[0].copy["w"]) == Bytes(size, late_rank + 1));
  }
}

TEST_F(WorkingCopyOrder, WarmAveragesReturnWhileTheStreamIsBusyAndACommitWaitsForThem) {
  warm_caches();
  UserStream stream(context, context.device(0));
  std::vector<Contribution> parts;
  for (const Device device : context.devices())
    parts.push_back({{context, device, {{"w", DType::f32, {size}}}}});
  parts[0].stream = stream.get();
  average(parts);
  start_average(parts).wait();
  const bool uses_nccl = context.counters().nccl.transfers > 0;
  if (!uses_nccl && context.ranks() > 1) GTEST_SKIP() << "the hosts add up what NCCL cannot";
  context.synchronize();

  stream.stall();
  for (int step = 0; step < 3; ++step) {
    average(parts);
    start_average(parts).wait();
  }
  EXPECT_TRUE(stream.stalled());
  barrier();
  stream.resume_in(100ms);
  if (is_writer() && uses_nccl) {
    parts[0].copy.commit(store, stream.get());
    EXPECT_FALSE(stream.stalled());
  }
  context.synchronize();
}

TEST_F(WorkingCopyOrder, ARankMayAllocateWhileAnotherHasYetToMarkItsArrays) {
  std::vector<Contribution> parts;
  for (const Device device : context.devices())
    parts.push_back({{context, device, {{"w", DType::f32, {size}}}}});
  Reduction pending = start_average(parts);
  if (context.rank() == 0) {
    pending.ready("w");
    std::this_thread::sleep_for(100ms);
    context.memory().allocate(DType::u8, {64 * mebibyte}, {}, {}, {.kind = MemoryKind::pinned});
  }
  barrier();
  EXPECT_NO_THROW(pending.wait());
}

TEST_F(WorkingCopyOrder, TheApplicationsPendingErrorSurvivesAWait) {
  warm_caches();
  UserStream stream(context, context.device(0));
  std::vector<Contribution> parts;
  for (const Device device : context.devices())
    parts.push_back({{context, device, {{"w", DType::f32, {1}}}}});
  parts[0].stream = stream.get();
  average(parts);
  stream.stall(50ms);
  EXPECT_EQ(cudaSetDevice(1000), cudaErrorInvalidDevice);
  average(parts);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidDevice);
}

TEST(WorkingCopyDeadline, HoldsForAStreamThatIsStuck) {
  Context context({.timeout = 1s});
  UserStream stream(context, context.device(0));
  std::vector<Contribution> parts;
  for (const Device device : context.devices())
    parts.push_back({{context, device, {{"w", DType::f32, {1}}}}});
  parts[0].stream = stream.get();
  stream.stall();
  EXPECT_EQ(thrown_by<FatalError>([&] { verify(parts); }).code(), ErrorCode::timeout);
  EXPECT_TRUE(stream.stalled());
}

}  // namespace
}  // namespace repliq::test
