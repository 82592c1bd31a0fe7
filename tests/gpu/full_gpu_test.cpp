#include <array>

#include "gpu/streams.hpp"
#include "sim/control.hpp"

// Models that leave a GPU no room for a second copy, nor for one of their largest array.
namespace repliq::test {
namespace {

class FullGpus : public ::testing::TestWithParam<Sync> {
 protected:
  static constexpr std::int64_t bucket = 2 * mebibyte;
  static constexpr std::int64_t model_bytes = 36 * mebibyte;

  FullGpus() { sim::set_gpu_bytes(model_bytes / 9 * 10); }
  void TearDown() override { sim::heal(); }

  /// One array has half of the model, and the others share the rest.
  WorkingCopy lend(std::int64_t arrays, std::int64_t bytes = model_bytes) const {
    std::vector<NamedArray> lent{{"large", memory.slice(0, 0, bytes / 2)}};
    const Array rest = memory.slice(0, bytes / 2, bytes).reshape({arrays, bytes / 2 / arrays});
    for (std::int64_t index = 0; index < arrays; ++index)
      lent.push_back({std::to_string(index), rest.select(0, index)});
    return {context, lent};
  }
  /// Cheaper than a new pattern, and as sure to show a part that is stale or misplaced.
  Array values_of(std::int64_t seed) const {
    return Array::borrow(values).slice(0, seed, seed + model_bytes);
  }
  void write(std::int64_t seed) { context.memory().copy(memory, values_of(seed), stream.get()); }
  bool has(std::int64_t seed) {
    return std::memcmp(read_back(context, memory, stream.get()).data(), values_of(seed).data(),
                       model_bytes) == 0;
  }
  void commit_and_pull(WorkingCopy& copy) {
    if (context.rank() == store.writer()) copy.commit(store, stream.get());
    store.sync();
    if (context.rank() != store.writer()) copy.pull(store, stream.get());
  }
  /// Launches, events and host waits.
  static std::array<std::uint64_t, 3> calls_so_far() {
    using sim::calls;
    return {calls("cudaLaunchKernel") + calls("cudaMemcpyAsync") + calls("ncclBroadcast"),
            calls("cudaEventRecord") + calls("cudaStreamWaitEvent"),
            calls("cudaEventSynchronize") + calls("cudaStreamSynchronize")};
  }

  Context context{{.bucket_bytes = bucket}};
  Store store{context, "weights", {.mode = GetParam()}};
  UserStream stream{context, context.device(0)};
  const Array memory =
      context.memory().allocate(DType::u8, {model_bytes}, context.device(0), stream.get());
  const Bytes values = pattern(model_bytes + 100, 1);
};

INSTANTIATE_TEST_SUITE_P(Modes, FullGpus, ::testing::Values(Sync::immediate, Sync::lazy));

TEST_P(FullGpus, LoadAndTakeTenUpdatesInTwoBuckets) {
  WorkingCopy copy = lend(18);
  const SharedFolder folder;
  sim::take_peak_device_bytes();
  {
    Store source(context, "source");
    if (context.rank() == 0) {
      write(50);
      copy.commit(source, stream.get());
      save(source, folder / "", {.shard_bytes = 8 * mebibyte});
      copy.zero(stream.get());
    }
  }
  load(store, folder / "");
  copy.pull(store, stream.get());
  EXPECT_TRUE(has(50));

  for (int update = 0; update < 10; ++update) {
    const int root = update < 6 ? 0 : last_rank();
    if (context.rank() == root) write(update);
    if (update % 2 == 0) {
      copy.broadcast(store, root, stream.get());
    } else {
      commit_and_pull(copy);
    }
    EXPECT_TRUE(has(update)) << "update " << update;
  }
  EXPECT_THAT(store.verify().mismatches, IsEmpty());
  EXPECT_LE(sim::take_peak_device_bytes(), model_bytes + 2 * bucket);

  const std::size_t before = context.memory().stats(context.device(0)).live_bytes;
  const Array last = values_of(9).slice(0, model_bytes - mebibyte, model_bytes);
  EXPECT_TRUE(holds(context, store, "17", last));
  EXPECT_EQ(context.memory().stats(context.device(0)).live_bytes - before, mebibyte);
  EXPECT_THROW(store.get("large"), OutOfMemory);
}

TEST_P(FullGpus, CallsGrowWithBucketsAndNotWithTensors) {
  for (const std::int64_t buckets : {2, 16}) {
    for (const std::int64_t arrays : {4, 2048}) {
      SCOPED_TRACE(std::to_string(arrays) + " arrays in " + std::to_string(buckets) + " buckets");
      WorkingCopy copy = lend(arrays, buckets * bucket);
      const auto before = calls_so_far();
      copy.broadcast(store, 0, stream.get());
      commit_and_pull(copy);
      const auto after = calls_so_far();
      EXPECT_LE(after[0] - before[0], 18 * buckets + 8);
      EXPECT_LE(after[1] - before[1], 48 * buckets + 16);
      EXPECT_LE(after[2] - before[2], buckets);
    }
  }
}

TEST_P(FullGpus, LackOfMemoryOnOneRankChangesNothing) {
  WorkingCopy copy = lend(18);
  write(1);
  copy.broadcast(store, 0, stream.get());
  if (context.rank() == 0) write(2);
  stream.finish();
  for (const char* function : {"cuMemCreate", "cudaHostRegister"}) {
    context.memory().purge();
    barrier();
    if (context.rank() == last_rank()) sim::fail_always(function, cudaErrorMemoryAllocation);
    const auto error = thrown_by<AgreedError>([&] { copy.broadcast(store, 0, stream.get()); });
    sim::heal();
    EXPECT_EQ(error.code(), ErrorCode::out_of_memory) << error.what();
    EXPECT_THAT(error.ranks(), ElementsAre(last_rank()));
    EXPECT_EQ(std::string_view(error.what()).ends_with("of host memory on this node"),
              std::string_view(function) == "cudaHostRegister");
    EXPECT_EQ(store.version(), 1);
    EXPECT_TRUE(copy.valid());
    EXPECT_TRUE(has(context.rank() == 0 ? 2 : 1));
  }
  copy.broadcast(store, 0, stream.get());
  EXPECT_TRUE(has(2));
}

TEST_P(FullGpus, ALackOfHostMemorySaysHowMuchIsNeeded) {
  Context tight({.bucket_bytes = bucket, .memory_limit = model_bytes / 2});
  Store small(tight, "small", {.mode = GetParam()});
  WorkingCopy copy(
      tight,
      {{"w", Array::borrow(memory.mutable_data(), DType::u8, memory.shape(), tight.device(0))}});
  write(context.rank());
  EXPECT_THAT(message_of<AgreedError>([&] { copy.broadcast(small, 0, stream.get()); }),
              ::testing::ContainsRegex("needs 36.*MiB of host memory"));
  EXPECT_EQ(small.version(), 0);
  EXPECT_TRUE(has(context.rank()));
}

TEST_P(FullGpus, PagesThatWereGivenBackArePinnedAnew) {
  for (int round = 0; round < 3; ++round) {
    const std::uint64_t before = sim::calls("cudaHostRegister");
    {
      Store passing(context, "passing", {.mode = GetParam()});
      WorkingCopy copy = lend(2, 4 * bucket);
      write(round + 10 * context.rank());
      copy.broadcast(passing, 0, stream.get());
      copy.pull(passing, stream.get());
      stream.finish();
      passing.sync();
    }
    EXPECT_GE(sim::calls("cudaHostRegister") - before, 4) << "round " << round;
    while (sum_over_ranks(context.memory().host_replica_stats().reserved_bytes) > 0)
      context.memory().purge();
  }
}

TEST_P(FullGpus, AColdHeapIsMappedWhileItsFirstBytesTravel) {
  if (GetParam() == Sync::lazy) GTEST_SKIP() << "only an immediate store pushes to GPUs";
  sim::heal();
  std::vector<NamedArray> arrays;
  for (std::int64_t at = 0; at < 16 * mebibyte; at += mebibyte)
    arrays.push_back({std::to_string(at), Array::borrow(values).slice(0, at, at + mebibyte)});
  // Bytes arrive although the memory for the last of them will never be there.
  if (context.rank() == last_rank()) sim::set_gpu_bytes(model_bytes + 8 * mebibyte);
  const std::uint64_t before = both_ways(context.counters().nccl);
  EXPECT_EQ(thrown_by<AgreedError>([&] { store.broadcast(arrays, 0); }).code(),
            ErrorCode::out_of_memory);
  EXPECT_GE(both_ways(context.counters().nccl), before + bucket);
  EXPECT_EQ(store.version(), 0);

  sim::heal();
  store.broadcast(arrays, 0);
  for (const auto& [name, value] : arrays) EXPECT_TRUE(holds(context, store, name, value));
}

TEST_P(FullGpus, VerifyAndRepairCoverTheCopyInHostMemory) {
  Context apart({.shared_memory = false, .bucket_bytes = bucket});
  Store own(apart, "own", {.mode = GetParam()});
  WorkingCopy copy(apart, apart.device(0), {{"w", DType::u8, {100'000}}});
  apart.memory().fill(copy["w"], 7);
  if (context.rank() == last_rank()) sim::ignore("cudaLaunchKernel");
  copy.broadcast(own);
  sim::heal();
  EXPECT_THAT(own.repair().mismatches, ElementsAre(VerifyReport::Mismatch{
                                           "w", last_rank(), VerifyReport::host_memory, true}));
  copy.zero();
  copy.pull(own);
  EXPECT_THAT(read_back(apart, copy["w"]), Each(7));
}

TEST_P(FullGpus, ReplicasThatAnUpdateFreesGoBackToTheDriver) {
  sim::heal();
  const std::size_t before = sim::device_bytes_in_use();
  store.broadcast({{"w", memory}}, 0, stream.get());
  store.get("w");
  EXPECT_GE(sim::device_bytes_in_use(), before + model_bytes);
  WorkingCopy small(context, {{"w", memory.slice(0, 0, 1)}});
  for (int update = 0; update < 3; ++update) {
    small.broadcast(store, 0, stream.get());
    sim::let_work_finish();
    store.sync();
  }
  EXPECT_LE(sim::device_bytes_in_use(), before + 2 * bucket);
}

}  // namespace
}  // namespace repliq::test
