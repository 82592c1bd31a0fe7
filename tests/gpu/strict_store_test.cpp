// Each wait and each hold in a store's and a working copy's calls, on one rank with two GPUs.

#include "gpu/strict.hpp"
#include "lazy/fixture.hpp"

namespace repliq::test {
namespace {

class StrictStores : public Strict, public ::testing::WithParamInterface<Sync> {
 protected:
  StrictStores() : Strict({.nccl = false}) {}
  void erase_all() {
    if (store.contains("w")) store.erase("w");
    free_what_can_be();
  }

  Store store{context, "test", {.mode = GetParam()}};
};

INSTANTIATE_TEST_SUITE_P(Modes, StrictStores, ::testing::Values(Sync::immediate, Sync::lazy));

TEST_P(StrictStores, WhatACommitCopiesIsHeldAtBothEnds) {
  store.set("w", ready(), side.get());
  free_what_can_be();
  const Array source = ready();
  store.set("w", source, side.get());
  erase_all();
  store.begin().set("w", source, side.get());
  free_what_can_be();
}

TEST_P(StrictStores, EveryReadFollowsTheCommit) {
  const SharedFolder folder;
  const std::vector<std::function<void()>> reads{
      [&] { peek(store.get("w", device, side.get()), side); },
      [&] { peek(store.get("w", other_device, on_other_device.get()), on_other_device); },
      [&] { EXPECT_THAT(read_back(context, store.get("w")), Each(1)); },
      [&] { EXPECT_THAT(store.verify().mismatches, IsEmpty()); },
      [&] { save(store, folder / ""); }};
  for (const auto& read : reads) {
    store.set("w", busy(), home.get());
    read();
    erase_all();
  }
}

TEST_P(StrictStores, AReplicaIsHeldForEveryStreamThatReadsIt) {
  const Array target = ready();
  store.set("w", target);
  EXPECT_CUDA(cudaMemcpyAsync(target.mutable_data(), store.get("w").data(), size, cudaMemcpyDefault,
                              nullptr));
  erase_all();
  store.set("w", ready());
  memory.copy(target, store.get("w", device, nullptr), side.get());
  erase_all();
  side.finish();
}

TEST_P(StrictStores, ABroadcastHasReadItsSourceOnReturn) {
  if (GetParam() == Sync::lazy) GTEST_SKIP() << "a lazy one reads it in the order of its stream";
  const Array source = busy();
  store.broadcast({{"w", source}}, 0, home.get());
  side.fill(source, 2);
  side.finish();
}

TEST_P(StrictStores, ACallThatFailsHalfwayFreesNothingInUse) {
  const Array source = ready();
  const auto commit_and_read = [&] {
    start_failing();
    store.set("w", source, side.get());
    store.get("w", other_device, on_other_device.get());
  };
  fail_each_call({"cudaMemcpyAsync", "cudaEventRecord"}, commit_and_read, [&] { erase_all(); });
}

TEST_P(StrictStores, AnArrayIsHeldForItsDigestEvenIfThatFails) {
  if (GetParam() != Sync::lazy) GTEST_SKIP() << "only a lazy commit takes a digest";
  const Array source = ready();
  for (const bool fails : {false, true}) {
    // The digest then ends well after the copy, and the allocator is asked in between.
    sim::slow_down(40ms);
    const std::size_t before = memory.stats(device).reserved_bytes;
    if (fails) {
      sim::fail("cudaMemcpyAsync", cudaErrorUnknown, 2);
      EXPECT_THROW(store.set("w", source, side.get()), Error);
    } else {
      store.set("w", source, side.get());
      store.erase("w");
    }
    EXPECT_TRUE(eventually([&] { return memory.stats(device).reserved_bytes <= before; }));
  }
}

TEST_P(StrictStores, AWorkingCopyIsReadyOnEveryStreamAndHeldForTheDefaultOne) {
  store.set("w", ready());
  {
    const WorkingCopy zeros(context, device, {{"w", DType::u8, {size}}});
    const WorkingCopy pulled = store.checkout(device);
    peek(pulled["w"], side);
    side.finish();
    const WorkingCopy more = zeros.zeros_like();
    side.fill(more["w"], 1);
    side.finish();
    EXPECT_CUDA(cudaMemsetAsync(zeros["w"].mutable_data(), 1, size, nullptr));
  }
  free_what_can_be();
}

using StrictAverages = Strict;

TEST_F(StrictAverages, ComeBetweenEachStreamsEarlierAndLaterWork) {
  for (const bool nccl : {true, false}) {
    Context own({.nccl = nccl});
    std::vector<Contribution> parts;
    for (UserStream* stream : {&home, &on_other_device}) {
      const Device where = parts.empty() ? device : other_device;
      parts.push_back({{own, where, {{"w", DType::f32, {size}}}}, 1, stream->get()});
    }
    for (const bool in_background : {false, true}) {
      home.fill(parts[0].copy["w"], 0);
      on_other_device.fill(parts[1].copy["w"], 0);
      if (in_background) {
        Reduction pending = start_sum(parts);
        pending.ready("w");
        pending.wait();
      } else {
        sum(parts);
      }
      home.fill(parts[0].copy["w"], 1);
    }
    home.finish();
    on_other_device.finish();
  }
}

TEST_F(StrictAverages, OfLentArraysTakeTurnsInSlotsThatOutlastThem) {
  Context own(direct({.bucket_bytes = 16 * kibibyte}));
  const std::array arrays{ready(DType::f32), ready_on(other_device, DType::f32)};
  average({{{own, {{"w", arrays[0]}}}, 1, home.get()},
           {{own, {{"w", arrays[1]}}}, 1, on_other_device.get()}});
  own.memory().purge();
  home.finish();
  on_other_device.finish();
}

TEST_F(StrictAverages, HoldTheMemoryOfAWorkingCopyThatIsDropped) {
  Context own(direct({.devices = "cuda:0"}));
  sum(WorkingCopy(own, own.device(0), {{"w", DType::f32, {size}}}), 2, home.get());
  sim::let_work_finish();
  own.memory().allocator(own.device(0)).trim();
  home.finish();
}

TEST_F(StrictAverages, ThatFailHaveStoppedWritingOnReturn) {
  sim::heal();
  Context own({.devices = "cuda:0,0"});
  std::vector<Contribution> parts;
  for (const Device each : own.devices())
    parts.push_back({{own, each, {{"w", DType::f32, {size}}}}});
  sim::fail("cudaLaunchKernel", cudaErrorUnknown, 1);
  EXPECT_THROW(average(parts), FatalError);
  side.fill(parts[0].copy["w"], 1);
  side.finish();
}

using StrictLaunches = Strict;

TEST_F(StrictLaunches, AreKeptApartFromAnotherThreadsDriverCalls) {
  Store store(context, "test");
  sim::heal();
  for (const char* function : {"ncclCommGetAsyncError", "cudaHostAlloc", "cudaFreeHost"})
    sim::linger(function, 1ms);
  const std::jthread churn([&](const std::stop_token& stop) {
    const Allocator pinned = memory.allocator({}, MemoryKind::pinned);
    while (!stop.stop_requested()) {
      void* block = pinned.allocate(256);
      std::this_thread::sleep_for(1ms);
      pinned.deallocate(block);
      std::this_thread::sleep_for(1ms);
    }
  });
  const Bytes values(size);
  for (int round = 0; round < 30; ++round) {
    EXPECT_THAT(store.broadcast({{"w", Array::borrow(values)}}, 0).transports, ElementsAre("NCCL"));
  }
}

}  // namespace
}  // namespace repliq::test
