// Each wait and each hold on the way between two ranks, which have two GPUs each.

#include "gpu/strict.hpp"

namespace repliq::test {
namespace {

class StrictPeers : public Strict {
 protected:
  explicit StrictPeers(bool nccl = true)
      : Strict({.nccl = nccl, .nccl_fetch = true, .deltas = Deltas::always}) {}

  /// The values, one byte changed, with their last write still queued on that device's stream.
  Array next_value(Device where) {
    ++values[5];
    Array array = memory.allocate(DType::u8, {std::ssize(values)}, where, stream_of(where));
    memory.copy(array, memory.clone(Array::borrow(values), where, stream_of(where)),
                stream_of(where));
    return array;
  }
  Stream stream_of(Device where) const {
    return where == device ? home.get() : on_other_device.get();
  }
  void commit(Store& store, Device where) {
    if (world_rank() == 0) {
      store.set("w", next_value(where), stream_of(where));
    } else {
      ++values[5];
    }
    store.sync();
  }
  void expect_sound_deltas() {
    EXPECT_GT(sum_over_ranks(context.counters().bytes_saved_by_deltas), 0);
    EXPECT_EQ(context.counters().deltas_rejected, 0);
  }

  Bytes values = pattern(size, 1);
};

TEST_F(StrictPeers, DeltasFollowTheirValuesAndTheirBases) {
  Store store(context, "test");
  for (int round = 0; round < 5; ++round) {
    store.broadcast({{"w", next_value(other_device)}}, round % 2, on_other_device.get());
  }
  EXPECT_TRUE(holds(context, store, "w", values));
  expect_sound_deltas();
}

TEST_F(StrictPeers, ADenseChunkOfADeltaArrivesWhole) {
  Store store(context, "test");
  values = pattern(4 * mebibyte + size, 1);
  commit(store, device);
  std::ranges::copy(pattern(size, 2), values.end() - size);
  commit(store, device);
  EXPECT_TRUE(holds(context, store, "w", values));
  expect_sound_deltas();
}

TEST_F(StrictPeers, ADeltaThatFailsHalfwayFreesNoScratchInUse) {
  Store store(context, "test");
  commit(store, device);
  const Array value = next_value(device);
  if (world_rank() == 0) sim::fail("cudaStreamSynchronize", cudaErrorUnknown);
  EXPECT_THROW(store.broadcast({{"w", value}}, 0, home.get()), AgreedError);
  free_what_can_be();
}

TEST_F(StrictPeers, AFetchFollowsItsSourceAndBothBases) {
  Store store(context, "test", {.mode = Sync::lazy});
  for (const Device where : {device, other_device, device, other_device}) {
    commit(store, where);
    if (world_rank() == 1) {
      EXPECT_TRUE(read_back(context, store.get("w", where)) == values);
      // The next fetch finds its base still on its way from this GPU to the other.
      const Device next = where == device ? other_device : device;
      store.get("w", next, stream_of(next));
    }
    barrier();
  }
  expect_sound_deltas();
}

TEST_F(StrictPeers, AFetchFromTwoGpusAtOnceWaitsForBoth) {
  Context own(direct({}));
  Store store(own, "test", {.mode = Sync::lazy});
  const Bytes small = pattern(1000, 1);
  if (world_rank() == 0) {
    Transaction change = store.begin();
    change.set("a", memory.clone(Array::borrow(small), device));
    change.set("b", memory.clone(Array::borrow(small), other_device));
    change.commit();
  }
  store.sync();
  store.snapshot().prefetch().wait();
  for (const char* name : {"a", "b"}) EXPECT_TRUE(read_back(own, store.get(name)) == small);
  barrier();
}

TEST_F(StrictPeers, AWholeFetchIsOverBeforeItsBytesAreRead) {
  for (const bool by_nccl : {true, false}) {
    Context own(direct({.nccl_fetch = by_nccl, .deltas = Deltas::off}));
    Store store(own, "test", {.mode = Sync::lazy});
    store.broadcast({{"w", Array::borrow(values)}}, 0);
    EXPECT_TRUE(holds(own, store, "w", values));
  }
}

TEST_F(StrictPeers, FetchesKeepTheirLaunchesApartFromDriverCalls) {
  Context own(direct({.nccl_fetch = true, .deltas = Deltas::off}));
  Store lazy(own, "lazy", {.mode = Sync::lazy});
  lazy.broadcast({{"w", Array::borrow(values)}}, 0);
  sim::heal();
  sim::linger("ncclCommGetAsyncError", 10ms);
  if (own.nodes() == 1) GTEST_SKIP() << "only a fetch between nodes launches NCCL";
  sim::linger("cudaHostAlloc", 25ms);
  const std::jthread churn([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(100us))
      own.memory().allocate(DType::u8, {1}, {}, {}, {.kind = MemoryKind::pinned});
  });
  for (int round = 0; round < 5; ++round) {
    lazy.broadcast({{"w", Array::borrow(values)}}, 0);
    lazy.get("w");
  }
}

TEST_F(StrictPeers, AFetchBetweenNodesWaitsForNoChunkAndMayBeDropped) {
  Context own(direct({.deltas = Deltas::off}));
  if (own.nodes() == 1) GTEST_SKIP() << "needs two nodes";
  Store lazy(own, "lazy", {.mode = Sync::lazy});
  values = pattern(12 * mebibyte, 1);
  lazy.broadcast({{"w", Array::borrow(values)}}, 0);
  const auto waits = [] {
    return sim::calls("cudaEventSynchronize") + sim::calls("cudaStreamSynchronize");
  };
  const std::uint64_t before = waits();
  barrier();
  lazy.snapshot().prefetch().wait();
  barrier();
  EXPECT_LE(waits() - before, 1);

  // The context then closes while chunks are on their way to the GPU.
  lazy.broadcast({{"w", Array::borrow(values)}}, 0);
  if (world_rank() == 1) {
    sim::slow_down(200ms);
    const std::uint64_t copies = sim::calls("cudaMemcpyAsync");
    lazy.snapshot().prefetch();
    while (sim::calls("cudaMemcpyAsync") < copies + 8) std::this_thread::sleep_for(1ms);
  }
  barrier();
}

TEST_F(StrictPeers, AFetchMayBeDroppedWhileItsSourceIsBeingRead) {
  Context own(direct({.deltas = Deltas::off}));
  if (own.nodes() == 1) GTEST_SKIP() << "needs two nodes";
  Store lazy(own, "lazy", {.mode = Sync::lazy});
  lazy.broadcast({{"w", Array::borrow(values)}}, 0);
  if (world_rank() == 0) {
    lazy.get("w");
    sim::slow_down(300ms);
  }
  const std::uint64_t copies = sim::calls("cudaMemcpyAsync");
  barrier();
  if (world_rank() == 1) lazy.snapshot().prefetch();
  while (world_rank() == 0 && sim::calls("cudaMemcpyAsync") == copies)
    std::this_thread::sleep_for(1ms);
  barrier();
}

TEST_F(StrictPeers, ANeighbourMapsARelaysArrayOnlyOnceItHasArrived) {
  Context own({.deltas = Deltas::off, .bucket_bytes = mebibyte});
  if (own.ranks() < 4) GTEST_SKIP() << "needs two nodes of two ranks";
  Store lazy(own, "lazy", {.mode = Sync::lazy});
  values = pattern(12 * mebibyte, 1);
  lazy.broadcast({{"w", Array::borrow(values)}}, 0);
  const Snapshot pinned = lazy.snapshot();
  if (world_rank() == 2) {
    sim::slow_down(200ms);
    pinned.prefetch();
    while (network(own.counters()).bytes_received == 0) std::this_thread::sleep_for(1ms);
  }
  barrier();
  if (world_rank() == 3) {
    EXPECT_TRUE(read_back(own, pinned.get("w")) == values);
    EXPECT_EQ(own.counters().exported_memory.bytes_received, values.size());
  }
  barrier();
}

TEST_F(StrictPeers, AReaderOnTheNodeMapsItsSourceAndCopiesOnce) {
  Context own({.deltas = Deltas::off});
  if (own.nodes() > 1) GTEST_SKIP() << "needs one node";
  Store lazy(own, "lazy", {.mode = Sync::lazy});
  values = pattern(5 * mebibyte + 3, 1);
  lazy.broadcast({{"w", Array::borrow(values)}}, 0);
  const std::uint64_t before = sim::calls("cudaMemcpyAsync") + sim::calls("cudaEventSynchronize");
  barrier();
  const Snapshot pinned = lazy.snapshot();
  pinned.prefetch().wait();
  barrier();
  EXPECT_EQ(sim::calls("cudaMemcpyAsync") + sim::calls("cudaEventSynchronize") - before,
            world_rank());
  // The source's memory is taken for other values as soon as it may be.
  const Bytes zeros(values.size());
  lazy.broadcast({{"w", Array::borrow(zeros)}}, 0);
  EXPECT_TRUE(read_back(own, pinned.get("w")) == values);
}

class StrictStaging : public StrictPeers {
 protected:
  StrictStaging() : StrictPeers(false) {}
};

TEST_F(StrictStaging, PinnedSlotsAreSentOnlyOnceTheyAreFull) {
  Store store(context, "test");
  values = pattern(3 * mebibyte, 1);
  commit(store, device);
  EXPECT_TRUE(holds(context, store, "w", values));
}

TEST_F(StrictStaging, PlanesPassThroughTheHostOnBothSides) {
  Store store(context, "test");
  values = pattern(300'000, 1);
  for (std::uint8_t& value : values) value &= 3;
  commit(store, device);
  EXPECT_TRUE(holds(context, store, "w", values));
  EXPECT_GT(sum_over_ranks(context.counters().bytes_saved_by_compression), 200'000);
}

TEST(SlowNccl, GivesWayToStepsThroughTheEndpoint) {
  Context context;
  if (context.nodes() == 1) GTEST_SKIP() << "needs two nodes";
  Store store(context, "test");
  Bytes values = pattern(16 * mebibyte, 1);
  sim::slow_down(5ms);
  for (const char* transport : {"NCCL", "NCCL", "MPI"}) {
    ++values[5];
    EXPECT_THAT(store.broadcast({{"w", Array::borrow(values)}}, 0).transports, Contains(transport));
  }
  sim::heal();
  EXPECT_TRUE(holds(context, store, "w", values));
  EXPECT_GT(sum_over_ranks(context.counters().bytes_saved_by_deltas), 15 * mebibyte);
}

}  // namespace
}  // namespace repliq::test
