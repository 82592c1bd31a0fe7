#include <optional>
#include <random>

#include "gpu/streams.hpp"

// When GPU memory may be handed out again. The simulator finds any race, and hardware the ones that
// the stalled streams provoke.
namespace repliq::test {
namespace {

using namespace std::chrono_literals;

class Reuse : public GpuTest {
 protected:
  Array on_stream(const UserStream& stream, std::int64_t bytes = size) {
    return memory.allocate(DType::u8, {bytes}, device, stream.get());
  }
  Bytes read(const Array& array, const UserStream& stream) {
    return read_back(context, array, stream.get());
  }

  MemoryManager& memory = context.memory();
  const Device device = context.device(0);
  const Allocator allocator = memory.allocator(device);
  const DeviceScope scope{context, device};
  UserStream first{context, device};
  UserStream second{context, device};
};

TEST_F(Reuse, OnAnotherStreamWaitsForTheFirstWithoutBlockingTheHost) {
  const Array result = on_stream(first, mebibyte);
  Array early = on_stream(first, mebibyte);
  const void* address = early.data();
  first.fill(early, 1);
  first.stall();
  first.copy(result, std::exchange(early, {}));
  const Array late = on_stream(second, mebibyte);
  second.fill(late, 2);
  EXPECT_EQ(late.data(), address);
  EXPECT_TRUE(first.stalled());
  first.finish();
  EXPECT_TRUE(read(result, first) == Bytes(mebibyte, 1));
  EXPECT_TRUE(read(late, second) == Bytes(mebibyte, 2));
}

TEST_F(Reuse, AtTheLimitWaitsForAPendingPartOfALiveSegment) {
  allocator.set_limits({.memory_limit = 2 * mebibyte});
  const Array tenant = on_stream(first, mebibyte);
  second.stall(100ms);
  allocator.deallocate(allocator.allocate(mebibyte, first.get()), second.get());
  EXPECT_EQ(allocator.stats().pending_bytes, mebibyte);
  const SubTensors rows = memory.sub_tensors(tenant.reshape({mebibyte / 8, 8}), {1});
  EXPECT_FALSE(second.stalled());
  EXPECT_EQ(allocator.stats().live_bytes, 2 * mebibyte);
}

TEST_F(Reuse, StaysBoundedWhenTheHostRunsAheadOfAConsumer) {
  const Array result = on_stream(second, mebibyte);
  on_stream(first, 2 * mebibyte);
  second.stall();
  for (int step = 1; step <= 20; ++step) {
    const Array gradient = on_stream(first, mebibyte);
    memory.fill(gradient, step, second.get());
    memory.copy(result, gradient, second.get());
  }
  EXPECT_TRUE(second.stalled());
  EXPECT_LE(allocator.stats().peak_reserved_bytes, 4 * mebibyte);
  second.finish();
  EXPECT_TRUE(read(result, second) == Bytes(mebibyte, 20));
}

TEST_F(Reuse, FollowsADestroyedStreamWhoseHandleComesBack) {
  const Array result = on_stream(first, mebibyte);
  first.finish();
  cudaStream_t handle = nullptr;
  for (int byte = 1; byte <= 3; ++byte) {
    EXPECT_CUDA(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
    memory.fill(memory.allocate(DType::u8, {mebibyte}, device, handle), byte, handle);
    EXPECT_CUDA(cudaStreamDestroy(handle));
  }
  const Array last = on_stream(second, mebibyte);
  second.fill(last, 4);
  EXPECT_TRUE(read(last, second) == Bytes(mebibyte, 4));
  EXPECT_EQ(allocator.stats().reserved_bytes, 2 * mebibyte);
}

TEST_F(Reuse, TellsThePerThreadStreamsOfThreadsAndGpusApart) {
  const auto work = [&](int byte) {
    for (const Device each : context.devices()) {
      const Array array = memory.allocate(DType::u8, {mebibyte}, each, cudaStreamPerThread);
      memory.fill(array, byte, cudaStreamPerThread);
      if (byte % 3 == 0)
        EXPECT_TRUE(read_back(context, array, cudaStreamPerThread) == Bytes(mebibyte, byte));
    }
  };
  for (int byte = 1; byte <= 6; ++byte) std::jthread(work, byte).join();
  EXPECT_EQ(allocator.stats().reserved_bytes, 2 * mebibyte);
}

TEST_F(Reuse, IsOrderedBetweenThreadsAndRandomStreams) {
  allocator.set_limits({.memory_limit = 8 * mebibyte});
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    std::array<std::optional<UserStream>, 2> streams;
    std::array<std::array<Array, 3>, 2> live;
    for (int step = 0; step < 300; ++step) {
      const std::size_t which = random() % 2;
      if (!streams[which] || random() % 40 == 0) {
        live[which] = {};
        streams[which].emplace(context, device);
      }
      Array& array = live[which][random() % 3] = {};
      array = on_stream(*streams[which], 1 + random() % (1 << (random() % 19)));
      const auto& user =
          streams[1 - which] && random() % 4 == 0 ? streams[1 - which] : streams[which];
      memory.fill(array, step % 256, user->get());
      if (random() % 16 == 0) ASSERT_TRUE(read(array, *user) == Bytes(array.bytes(), step % 256));
      if (random() % 64 == 0) allocator.trim();
    }
    live = {};
  };
  std::array{std::jthread(work, 1), std::jthread(work, 2)}[0].join();
  EXPECT_CUDA(cudaDeviceSynchronize());
  memory.purge();
  EXPECT_EQ(allocator.stats().reserved_bytes, 0);
}

TEST_F(Reuse, OfAWorkspaceFollowsEveryStreamThatUsedIt) {
  warm_caches();
  Workspaces& spaces = context.workspaces();
  const Array result = buffer(device);
  for (const std::size_t initial_bytes : {0L, 2 * size}) {
    const Workspace workspace =
        spaces.get(std::to_string(initial_bytes), {.initial_bytes = initial_bytes});
    UserStream reader(context, device);
    reader.stall();
    Transaction change = store.begin();
    {
      const WorkspaceScope cycle = workspace.open(first.get());
      const Array array = cycle.allocate(DType::u8, {size});
      memory.fill(array, 1, reader.get());
      change.set("w", array, reader.get());
      reader.copy(result, array);
      memory.record_use(array, reader.get());
    }
    for (UserStream* next : {&second, &first}) {
      const WorkspaceScope cycle = workspace.open(next->get());
      next->fill(cycle.allocate(DType::u8, {size}), 2);
    }
    EXPECT_TRUE(reader.stalled());
    change.commit();
    reader.finish();
    EXPECT_TRUE(read(result, reader) == Bytes(size, 1));
    EXPECT_TRUE(holds("w", Bytes(size, 1)));
  }
}

TEST_F(Reuse, OfPinnedMemoryWaitsForTheCopyThatReadsIt) {
  warm_caches();
  const Array result = on_stream(first);
  const auto send = [&](const Array& pinned, std::uint8_t byte) {
    std::ranges::fill(pinned.mutable_values<std::uint8_t>(), byte);
    if (byte != 1) return;
    first.stall(100ms);
    EXPECT_CUDA(cudaMemcpyAsync(result.mutable_data(), pinned.data(), size, cudaMemcpyDefault,
                                first.get()));
  };
  for (const std::uint8_t byte : {1, 2}) {
    send(memory.allocate(DType::u8, {size}, device, first.get(), {.kind = MemoryKind::pinned}),
         byte);
  }
  EXPECT_TRUE(read(result, first) == Bytes(size, 1));
  first.fill(result, 0);
  for (const std::uint8_t byte : {1, 2}) {
    const WorkspaceScope cycle =
        context.workspaces().open("w", {.initial_bytes = size}, first.get());
    send(cycle.allocate(DType::u8, {size}, {.kind = MemoryKind::pinned}), byte);
  }
  EXPECT_TRUE(read(result, first) == Bytes(size, 1));
}

TEST_F(Reuse, OfPinnedMemoryFollowsARecordedUse) {
  const Allocator pinned = memory.allocator({}, MemoryKind::pinned);
  Array array = memory.allocate(DType::u8, {256}, {}, {}, {.kind = MemoryKind::pinned});
  void* raw = pinned.allocate(512);
  first.stall();
  memory.record_use(std::exchange(array, {}), first.get());
  pinned.deallocate(raw, first.get());
  EXPECT_EQ(pinned.stats().pending_bytes, 768);
}

TEST_F(Reuse, MovesFollowBothStreamsAndAClosedRing) {
  warm_caches();
  Workspaces& spaces = context.workspaces();
  const WorkspaceScope outer = spaces.open("outer", {.initial_bytes = size}, first.get());
  WorkspaceScope ring =
      spaces.open("ring", {.reset = WorkspaceConfig::Reset::circular}, second.get());
  const Array array = ring.allocate(DType::u8, {size});
  second.fill(array, 1);
  first.stall(100ms);
  const Array kept = spaces.leverage(array);
  second.fill(array, 2);
  ring.close();
  EXPECT_TRUE(read_back(context, spaces.detach(array)) == Bytes(size, 2));
  EXPECT_TRUE(read(kept, first) == Bytes(size, 1));
}

TEST_F(Reuse, AtTheLimitOfOneGpuLeavesOtherMemoryAlone) {
  allocator.preallocate(4 * mebibyte);
  EXPECT_THROW(memory.allocate(DType::u8, {1L << 44}, {}), OutOfMemory);
  EXPECT_GE(allocator.stats().reserved_bytes, 4 * mebibyte);
}

TEST_F(Reuse, NeverHappensUnderAGraphAndACaptureIsRefusedClearly) {
  const Workspace workspace = context.workspaces().get("w", {.initial_bytes = size});
  WorkspaceScope cycle = workspace.open(first.get());
  const void* captured = cycle.allocate(size);
  on_stream(second, 1);  // Leaves an event to ask about.
  EXPECT_CUDA(cudaStreamBeginCapture(first.get(), cudaStreamCaptureModeGlobal));
  memory.reclaim();
  cycle.close();
  EXPECT_THAT(message_of([&] { std::ignore = workspace.open(first.get()); }),
              HasSubstr("CUDA graph"));
  EXPECT_THAT(message_of([&] { on_stream(first, 9 * mebibyte); }), HasSubstr("CUDA graph"));
  cudaGraph_t graph = nullptr;
  EXPECT_CUDA(cudaStreamEndCapture(first.get(), &graph));
  EXPECT_CUDA(cudaGraphDestroy(graph));

  EXPECT_NE(workspace.open(first.get()).allocate(size), captured);
  first.finish();
  memory.purge();
  EXPECT_GE(allocator.stats().pending_bytes, size);
}

}  // namespace
}  // namespace repliq::test
