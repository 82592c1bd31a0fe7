#include "gpu/streams.hpp"

// These run on the simulator and on hardware.
namespace repliq::test {
namespace {

using namespace std::chrono_literals;
using StreamOrder = GpuTest;

TEST_F(StreamOrder, ACommitFollowsTheCallersStreamWithoutBlocking) {
  warm_caches();
  if (is_writer()) {
    UserStream producer(context, context.device(0));
    UserStream consumer(context, last_device());
    const Array source = buffer(context.device(0));
    const Array result = buffer(last_device());
    producer.stall();
    producer.fill(source, 7);
    store.set("w", source, producer.get());
    producer.fill(source, 8);
    consumer.copy(result, store.get("w", last_device(), consumer.get()));
    EXPECT_TRUE(producer.stalled());
    producer.finish();
    consumer.finish();
    EXPECT_TRUE(read_back(context, result) == Bytes(size, 7));
  }
  store.sync();
  EXPECT_TRUE(holds("w", Bytes(size, 7)));
}

TEST_F(StreamOrder, AGetWithoutAStreamWaitsForTheBytes) {
  warm_caches();
  if (!is_writer()) return;
  UserStream producer(context, context.device(0));
  const Array source = buffer(context.device(0));
  producer.stall(100ms);
  producer.fill(source, 7);
  store.set("w", source, producer.get());
  EXPECT_TRUE(holds("w", Bytes(size, 7)));
}

TEST_F(StreamOrder, ABroadcastWaitsForItsSourceAndIsWholeOnAnyStreamAtOnce) {
  warm_caches();
  UserStream producer(context, last_device());
  UserStream side(context, context.device(0));
  const Array source = buffer(last_device());
  const Array result = buffer(context.device(0));
  for (const int root : {0, last_rank()}) {
    producer.stall(50ms);
    producer.fill(source, 10 + root);
    store.broadcast({{"w", source}}, root, producer.get());
    const Array replica = store.get("w");
    side.copy(result, replica);
    side.finish();
    producer.finish();
    EXPECT_TRUE(read_back(context, result) == Bytes(size, 10 + root));
  }
}

TEST_F(StreamOrder, AReplicaThatAStreamStillReadsIsNotReused) {
  warm_caches();
  const auto publish = [&](std::uint8_t byte) {
    const Bytes values(size, byte);
    store.broadcast({{"w", Array::borrow(values)}}, 0);
  };
  publish(1);
  UserStream slow(context, last_device());
  const Array result = buffer(last_device());
  slow.stall();
  slow.copy(result, store.get("w", last_device(), slow.get()));
  for (std::uint8_t byte = 2; byte < 6; ++byte) publish(byte);
  EXPECT_GE(context.memory().stats(last_device()).pending_bytes, size);
  slow.finish();
  EXPECT_TRUE(read_back(context, result) == Bytes(size, 1));
}

TEST_F(StreamOrder, AReplicaThatTheDefaultStreamStillReadsIsNotReused) {
  warm_caches();
  const Array result = buffer(context.device(0));
  const DeviceScope scope(context, context.device(0));
  for (std::uint8_t byte = 1; byte < 5; ++byte) {
    const Bytes values(size, byte);
    store.broadcast({{"w", Array::borrow(values)}}, 0);
    EXPECT_CUDA(cudaMemcpyAsync(result.mutable_data(), store.get("w").data(), size,
                                cudaMemcpyDeviceToDevice, nullptr));
  }
  EXPECT_TRUE(read_back(context, result) == Bytes(size, 4));
}

TEST_F(StreamOrder, MemoryThatAQueuedCopyUsesIsNotHandedOut) {
  warm_caches();
  if (!is_writer()) return;
  UserStream slow(context, context.device(0));
  UserStream other(context, context.device(0));
  Array source = on(context.device(0), Bytes(size, 3));
  slow.stall();
  store.begin().set("dropped", source, slow.get());
  store.set("w", std::exchange(source, {}), slow.get());
  const std::vector<Array> newcomers{buffer(context.device(0)), buffer(context.device(0))};
  for (const Array& newcomer : newcomers) other.fill(newcomer, 9);
  other.finish();
  slow.finish();
  EXPECT_TRUE(holds("w", Bytes(size, 3)));
  for (const Array& newcomer : newcomers)
    EXPECT_TRUE(read_back(context, newcomer) == Bytes(size, 9));
}

TEST_F(StreamOrder, APinnedSourceIsReadBeforeSetReturns) {
  if (!is_writer()) return;
  const DeviceScope scope(context, context.device(0));
  void* pinned = nullptr;
  EXPECT_CUDA(cudaHostAlloc(&pinned, size, cudaHostAllocDefault));
  std::memset(pinned, 1, size);
  store.set("w", Array::borrow(pinned, DType::u8, {size}));
  std::memset(pinned, 2, size);
  EXPECT_TRUE(holds("w", Bytes(size, 1)));
  EXPECT_CUDA(cudaFreeHost(pinned));
}

using GoodGuest = GpuTest;

TEST_F(GoodGuest, LeavesTheCurrentGpuAndTheLastErrorAlone) {
  const auto current = [] {
    int ordinal = -1;
    EXPECT_CUDA(cudaGetDevice(&ordinal));
    return ordinal;
  };
  const DeviceScope scope(context, last_device());
  EXPECT_EQ(current(), last_device().ordinal());
  const Context second;
  store.broadcast({{"w", on(context.device(0), Floats(9)).slice(0, 0, 9, 2)}}, 0);
  store.verify();
  EXPECT_THROW(context.memory().allocate(DType::u8, {1L << 44}, context.device(0)), OutOfMemory);
  EXPECT_EQ(current(), last_device().ordinal());
  EXPECT_CUDA(cudaGetLastError());
}

TEST_F(GoodGuest, TheGpusDigestIsTheHosts) {
  Context host({.devices = "host"});
  Store twin(host, "twin");
  const Bytes bytes = pattern(3 * mebibyte, 1);
  std::vector<NamedArray> arrays;
  for (const std::int64_t count : {0L, 1L, 8L, 9L, 17L, 4097L, 128 * kibibyte, 3 * mebibyte - 5}) {
    arrays.push_back({std::to_string(count), Array::borrow(bytes).slice(0, 0, count)});
  }
  twin.broadcast(arrays, 0);
  store.broadcast(arrays, 0);
  const VerifyReport report = store.verify();
  EXPECT_THAT(report.mismatches, IsEmpty());
  EXPECT_EQ(report.digest, twin.verify().digest);
}

}  // namespace
}  // namespace repliq::test
