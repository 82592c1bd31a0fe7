// Each wait and each hold between lent arrays and host memory, on two ranks of two GPUs each.

#include "gpu/strict.hpp"
#include "lazy/fixture.hpp"

namespace repliq::test {
namespace {

/// Without shared memory, host replicas are pinned blocks that go straight back to the driver.
class StrictLoans : public Strict, public ::testing::WithParamInterface<Sync> {
 protected:
  StrictLoans()
      : Strict({.deltas = Deltas::off, .shared_memory = false, .bucket_bytes = 32 * kibibyte}) {}

  Store store{context, "test", {.mode = GetParam()}};
};

INSTANTIATE_TEST_SUITE_P(Modes, StrictLoans, ::testing::Values(Sync::immediate, Sync::lazy));

TEST_P(StrictLoans, ABroadcastComesBetweenItsStreamsEarlierAndLaterWork) {
  const Array lent = ready(DType::u8, 2 * size);
  WorkingCopy copy(context, {{"w", lent}});
  for (const int root : {0, 1}) {
    for (int lag = 0; lag < 8; ++lag) side.fill(lent, 10 + world_rank() + root);
    copy.broadcast(store, root, side.get());
    peek(lent, side);
    EXPECT_TRUE(holds(context, store, "w", Bytes(2 * size, 10 + 2 * root)));
    side.finish();
  }
  EXPECT_THAT(store.verify().mismatches, IsEmpty());
}

TEST_P(StrictLoans, ACommitIsInHostMemoryBeforeAnythingReadsIt) {
  const SharedFolder folder;
  WorkingCopy target(context, {{"w", ready()}, {"twin", ready()}});
  const Array one = ready();
  WorkingCopy tied(context, {{"w", one}, {"twin", one}});
  const std::vector<std::function<void()>> reads{
      [&] { target.pull(store, side.get()); }, [&] { tied.pull(store, side.get()); },
      [&] { peek(store.get("w", device, side.get()), side); },
      [&] { save(store, folder / std::to_string(world_rank())); }};
  for (int round = 0; const auto& read : reads) {
    if (world_rank() == 0) {
      const WorkingCopy source(context, {{"w", busy()}, {"twin", busy()}});
      for (const auto& [name, array] : source.arrays()) home.fill(array, round + 1);
      source.commit(store, home.get());
      read();
    }
    store.sync();
    read();
    EXPECT_TRUE(holds(context, store, "twin", Bytes(size, ++round)));
    barrier();
    free_what_can_be();
  }
  side.finish();
}

TEST_P(StrictLoans, APullHoldsBothEndsAndFollowsTheArraysOwnStream) {
  for (const bool has_home : {true, false}) {
    {
      Store passing(context, "passing", {.mode = GetParam()});
      WorkingCopy(context, {{"w", ready()}}).broadcast(passing);
      WorkingCopy target = has_home ? WorkingCopy(context, {{"w", busy()}})
                                    : WorkingCopy(context, device, {{"w", DType::u8, {size}}});
      barrier();
      sim::slow_down(40ms);
      if (has_home) home.fill(target["w"], 1);
      target.pull(passing, side.get());
    }
    memory.purge();
    sim::slow_down(5ms);
    free_what_can_be();
  }
}

TEST_P(StrictLoans, ACommitOrPullThatFailsHalfwayFreesNothingInUse) {
  const auto commit_and_pull = [&] {
    if (world_rank() != 0) return;
    WorkingCopy copy(context, {{"w", ready()}});
    start_failing();
    copy.commit(store, side.get());
    copy.pull(store, side.get());
  };
  fail_each_call({"cudaLaunchKernel", "cudaEventRecord"}, commit_and_pull);
}

TEST_P(StrictLoans, AnotherRanksPagesAreHeldUntilTheGpuHasReadThem) {
  Context own;
  Store shared(own, "shared", {.mode = GetParam()});
  WorkingCopy copy(own, own.device(0), {{"w", DType::u8, {size}}});
  side.fill(copy["w"], 1);
  copy.broadcast(shared, 0, side.get());
  if (world_rank() == 1) {
    copy.pull(shared, side.get());  // Leaves what a pull needs in the caches.
    copy.zero(side.get());
    side.finish();
    side.stall();
    copy.pull(shared, side.get());
  }
  barrier();
  for (int value = 2; value < 6; ++value) {
    if (world_rank() == 0) {
      side.fill(copy["w"], value);
      copy.commit(shared, side.get());
    }
    shared.sync();
    shared.sync();
  }
  EXPECT_EQ(side.stalled(), world_rank() == 1) << "the host has waited for the GPU";
  side.finish();
  EXPECT_THAT(read_back(own, copy["w"]), Each(world_rank() == 0 ? 5 : 1));
}

TEST_P(StrictLoans, PinningAndMappingStayOutOfAnotherThreadsLaunches) {
  sim::heal();
  Context own({.deltas = Deltas::off});
  Store churned(own, "churned", {.mode = GetParam()});
  Store pushed(own, "pushed");
  const Bytes values(mebibyte);
  const WorkingCopy copy(own, own.device(0), {{"w", DType::u8, {8 * mebibyte}}});
  for (const char* function : {"ncclCommGetAsyncError", "cudaHostRegister", "cudaHostUnregister",
                               "cuMemImportFromShareableHandle", "cuMemUnmap"})
    sim::linger(function, 1ms);
  std::atomic<std::uint64_t> cycles = 0;
  const std::jthread churn([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++cycles) {
      std::this_thread::sleep_for(1ms);
      if (world_rank() == 0 && GetParam() == Sync::immediate) {
        churned.begin().set(copy);
        own.memory().purge();
      } else if (world_rank() == 0) {
        churned.set("mapped", Array::borrow(values));
      } else if (churned.contains("mapped")) {
        churned.get("mapped");
      }
    }
  });
  for (int round = 0; round < 40 || sum_over_ranks(cycles < 20 ? 1 : 0) > 0; ++round)
    pushed.broadcast({{"w", Array::borrow(values).slice(0, 0, 100)}}, 0);
}

TEST_P(StrictLoans, WithoutNcclACommitIsSentOnlyOnceItIsInHostMemory) {
  Context own({.nccl = false, .shared_memory = false});
  Store staged(own, "staged", {.mode = GetParam()});
  WorkingCopy copy(own, own.device(0), {{"w", DType::u8, {size}}});
  sim::slow_down(40ms);
  side.fill(copy["w"], 3 + world_rank());
  copy.broadcast(staged, 0, side.get());
  EXPECT_THAT(read_back(own, copy["w"], side.get()), Each(3));
}

TEST_P(StrictLoans, ARefusedBroadcastHoldsWhatItsDigestsRead) {
  Context own;
  Store shared(own, "shared", {.mode = GetParam()});
  {
    WorkingCopy copy(own, {{"w", ready()}});
    sim::slow_down(100ms);
    if (world_rank() == 1) sim::fail("cudaHostRegister", cudaErrorMemoryAllocation);
    EXPECT_THROW(copy.broadcast(shared, 0, side.get()), AgreedError);
  }
  memory.allocator(device).trim();
  side.finish();
}

TEST_P(StrictLoans, OneBroadcastReadsEachArrayOnItsOwnGpu) {
  const Array first = ready(DType::u8, 1000);
  const Array second = ready_on(other_device, DType::u8, 1000);
  memory.fill(first, 1);
  memory.fill(second, 2);
  store.broadcast({{"first", first}, {"second", second}}, 0);
  EXPECT_TRUE(holds(context, store, "first", Bytes(1000, 1)));
  EXPECT_TRUE(holds(context, store, "second", Bytes(1000, 2)));
}

TEST_P(StrictLoans, ASmallArrayIsMovedOnlyOnceItIsInHostMemory) {
  Context own({.devices = "cuda:0", .alone = true});
  Store packed(own, "packed", {.mode = GetParam()});
  std::vector<ArrayInfo> arrays(300, {"", DType::u8, {16 * kibibyte}});
  for (int index = 0; ArrayInfo & array : arrays) array.name = std::to_string(index++);
  const WorkingCopy many(own, own.device(0), arrays);
  arrays.resize(4);
  arrays[0].name = "kept";
  const WorkingCopy few(own, own.device(0), arrays);
  for (int warming = 0; warming < 2; ++warming) {
    Transaction dropped = packed.begin();
    for (const WorkingCopy* copy : {&few, &many, &many}) dropped.set(*copy);
  }
  read_back(own, many["0"]);
  UserStream slow(own, own.device(0));
  slow.stall(300ms);
  slow.fill(few["kept"], 9);
  few.commit(packed, slow.get());
  many.commit(packed);
  EXPECT_TRUE(holds(own, packed, "kept", Bytes(16 * kibibyte, 9)));
}

}  // namespace
}  // namespace repliq::test
