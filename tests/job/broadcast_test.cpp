#include <limits>

#include "support/job.hpp"

namespace repliq::test {
namespace {

using Broadcasts = JobTest;

TEST_F(Broadcasts, ComeFromAnyRankAndDevice) {
  for (int root = 0; root < context.ranks(); ++root) {
    for (std::size_t device = 0; device < 2; ++device) {
      const Bytes values = pattern(70'001, 2 * root + device);
      std::vector<NamedArray> arrays;
      if (context.rank() == root) {
        arrays.push_back({"w", on(device == 0 ? context.device(0) : last_device(), values)});
      }
      const SyncReport report = store.broadcast(arrays, root);
      EXPECT_EQ(report.arrays, 1);
      EXPECT_EQ(report.bytes, values.size());
      EXPECT_EQ(store.writer(), root);
      EXPECT_TRUE(holds("w", values));
    }
  }
}

TEST_F(Broadcasts, KeepTheOldWritersLastCommit) {
  const Floats values{5};
  if (is_writer()) store.set("old", Array::borrow(values));
  EXPECT_EQ(store.broadcast({{"new", Array::borrow(values)}}, last_rank()).version, 2);
  EXPECT_TRUE(holds("old", values));
  EXPECT_TRUE(holds("new", values));
}

TEST_F(Broadcasts, MoveEveryDTypeAsRawBytes) {
  Bytes bytes = pattern(8 * 24, 1);
  const std::array<std::uint32_t, 3> nans_and_minus_zero{0x7fc00001, 0xff800001, 0x80000000};
  std::memcpy(bytes.data(), nans_and_minus_zero.data(), sizeof nans_and_minus_zero);
  std::vector<NamedArray> arrays;
  for (int index = 0; index < detail::dtype_count; ++index) {
    const auto dtype = static_cast<DType>(index);
    const std::string name(to_string(dtype));
    arrays.push_back({name, Array::borrow(bytes.data(), dtype, {2, 3, 4})});
    arrays.push_back({name + " empty", Array::borrow(bytes.data(), dtype, {4, 0})});
    if (bits(dtype) >= 8)
      arrays.push_back({name + " scalar", Array::borrow(bytes.data(), dtype, {})});
  }
  arrays.push_back({"", Array::borrow(bytes.data(), DType::u8, {1, 2, 1, 2, 1, 2, 1, 2, 1, 2})});
  store.broadcast(arrays, last_rank());
  for (const auto& [name, value] : arrays) EXPECT_TRUE(holds(name, value));
}

TEST_F(Broadcasts, OfNothingButEmptyArraysWork) {
  const Floats none;
  EXPECT_EQ(store.broadcast({{"a", Array::borrow(none)}}, last_rank()).bytes, 0);
  EXPECT_EQ(store.broadcast({{"b", on(last_device(), none)}}, 0).bytes, 0);
  EXPECT_EQ(store.broadcast({}, 0).version, 3);
  EXPECT_TRUE(holds("a", none));
  EXPECT_TRUE(holds("b", none));
  EXPECT_THAT(store.verify().mismatches, IsEmpty());
}

TEST_F(Broadcasts, DeliverTheLogicalValuesOfViews) {
  const std::vector<std::int16_t> values{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  for (const Array& whole : {Array::borrow(values), on(last_device(), values)}) {
    const Array matrix = whole.reshape({3, 4});
    const auto* last = static_cast<const std::int16_t*>(whole.data()) + 11;
    store.broadcast({{"transposed", matrix.transpose().slice(0, 0, 2)},
                     {"column", matrix.select(1, 1)},
                     {"columns", matrix.slice(1, 2, 4)},
                     {"reversed", Array::borrow(last, DType::i16, {3}, whole.device(), {-1})}},
                    0);
    const auto found = [&](const char* name) {
      return read_back<std::int16_t>(context, store.get(name));
    };
    EXPECT_THAT(found("transposed"), ElementsAre(0, 4, 8, 1, 5, 9));
    EXPECT_THAT(found("column"), ElementsAre(1, 5, 9));
    EXPECT_THAT(found("columns"), ElementsAre(2, 3, 6, 7, 10, 11));
    EXPECT_THAT(found("reversed"), ElementsAre(11, 10, 9));
  }
}

TEST_F(Broadcasts, GatherLargeViewsInEveryWidth) {
  const Bytes bytes = pattern(3 * mebibyte, 4);
  const Array there = on(last_device(), bytes).reshape({3, 512, 2048});
  const Array here = Array::borrow(bytes).reshape({3, 512, 2048});
  for (const std::int64_t width : {1, 2, 4, 8, 16}) {
    const auto view = [&](const Array& whole) {
      return whole.slice(2, width, 100 * width).permute({1, 0, 2});
    };
    store.broadcast({{"view", view(there)}}, 0);
    EXPECT_TRUE(holds("view", view(here))) << width;
  }
}

TEST(Packing, AlignsSmallArraysAndSplitsLargeOnes) {
  Context context({.chunk_bytes = 1000, .bucket_bytes = 4096});
  Store store(context, "test");
  const Bytes bytes = pattern(100'003, 1);
  const std::vector<NamedArray> arrays{{"bf16", Array::borrow(bytes.data(), DType::bf16, {3})},
                                       {"f32", Array::borrow(&bytes[8], DType::f32, {1})},
                                       {"page", Array::borrow(bytes.data(), DType::u8, {4096})},
                                       {"large", Array::borrow(bytes)}};
  store.broadcast(arrays, last_rank());
  for (const auto& [name, value] : arrays) {
    EXPECT_TRUE(holds(context, store, name, value));
    EXPECT_EQ(
        reinterpret_cast<std::uintptr_t>(store.get(name).data()) % (value.bytes() > 256 ? 256 : 16),
        0);
  }
  const Counters counters = context.counters();
  EXPECT_LE(network(counters).bytes_sent, 1000 * network(counters).transfers);
  EXPECT_LE(both_ways(counters.nccl), 4096 * counters.nccl.transfers);
}

TEST(Packing, MakesCallsGrowWithBytesAndNotWithArrays) {
  Context context({.bucket_bytes = mebibyte});
  const Bytes bytes = pattern(8 * mebibyte, 1);
  const auto calls_for = [&](std::int64_t count, std::int64_t each) {
    Store store(context, "test");
    std::vector<NamedArray> arrays;
    for (std::int64_t i = 0; i < count; ++i) {
      arrays.push_back(
          {std::to_string(i), Array::borrow(bytes).slice(0, i * each, (i + 1) * each)});
    }
    const Counters before = context.counters();
    store.broadcast(arrays, 0);
    EXPECT_TRUE(holds(context, store, arrays.back().name, arrays.back().value));
    return Counters{.mpi = {network(context.counters()).transfers - network(before).transfers},
                    .nccl = {context.counters().nccl.transfers - before.nccl.transfers}};
  };
  const Counters one = calls_for(1, 4 * mebibyte);
  const Counters many = calls_for(4096, kibibyte);
  if (sum_over_ranks(one.nccl.transfers + one.mpi.transfers) == 0) {
    GTEST_SKIP() << "this job needs neither NCCL nor MPI for its payload";
  }
  EXPECT_EQ(many.nccl.transfers, one.nccl.transfers);
  EXPECT_EQ(calls_for(64, 64 * kibibyte).nccl.transfers, one.nccl.transfers);
  EXPECT_EQ(calls_for(8192, kibibyte).nccl.transfers, 2 * one.nccl.transfers);
  EXPECT_LE(many.mpi.transfers, 2 * one.mpi.transfers);
}

TEST(Packing, KeepsGpuSourcesTogetherInAHeapWithHoles) {
  Context context;
  Store store(context, "test");
  const Bytes bytes = pattern(40'000, 1);
  const Array source = context.memory().clone(Array::borrow(bytes), context.device(0));
  std::vector<NamedArray> all;
  std::vector<NamedArray> every_other;
  for (int i = 0; i < 128; ++i) {
    all.push_back({std::to_string(i), source});
    if (i % 2 == 0) every_other.push_back(all.back());
  }
  store.broadcast(all, 0);
  store.broadcast(every_other, 0);
  const std::uint64_t before = context.counters().nccl.transfers;
  if (before == 0) GTEST_SKIP() << "this job does not use NCCL";
  store.broadcast(all, 0);
  EXPECT_LE(context.counters().nccl.transfers - before, 10);
  EXPECT_TRUE(holds(context, store, "127", bytes));
}

TEST_F(Broadcasts, TakeTheExpectedTransportAndMakeOneCopyPerHolder) {
  const char* expected = std::getenv("EXPECTED_TRANSPORTS");  // NOLINT(concurrency-mt-unsafe)
  if (expected == nullptr) GTEST_SKIP() << "EXPECTED_TRANSPORTS is not set";
  const Bytes values = pattern(5 * mebibyte, 1);
  std::string used;
  for (const std::string& name :
       store.broadcast({{"w", Array::borrow(values)}}, last_rank()).transports) {
    used += (used.empty() ? "" : "+") + name;
  }
  EXPECT_EQ(used.empty() ? "none" : used, expected);

  const auto uses = [&](const char* name) { return used.find(name) != std::string::npos; };
  const Counters counters = context.counters();
  const std::uint64_t sharers =
      sum_over_ranks(counters.shared_memory.bytes_received) / values.size();
  EXPECT_EQ(sharers > 0, uses("shared memory"));
  EXPECT_EQ(both_ways(counters.nccl), uses("NCCL") ? values.size() : 0);
  EXPECT_EQ(sum_over_ranks(network(counters).bytes_received),
            uses("NCCL") ? 0 : (context.ranks() - sharers - 1) * values.size());
  if (sharers > 0 && !uses("pinned staging")) {
    EXPECT_EQ(context.ranks() - sharers, context.nodes());
  }
}

TEST_F(Broadcasts, VerifyNamesTheReplicaThatDiffers) {
  const Bytes values = pattern(300'005, 1);
  const Bytes others = pattern(values.size(), 2);
  store.broadcast({{"good", Array::borrow(others)}, {"w", Array::borrow(values)}}, 0);
  const VerifyReport sound = store.verify();
  EXPECT_THAT(sound.mismatches, IsEmpty());
  EXPECT_EQ(sound.replicas, sum_over_ranks(context.devices().size()));

  // A replica in another rank's arena cannot be written, and the writer's first settles a tie.
  const bool can_spoil = context.counters().shared_memory.bytes_received == 0 &&
                         (!is_writer() || (!last_device().is_host() && last_device().index() > 0));
  if (sum_over_ranks(can_spoil ? 1 : 0) == 0) GTEST_SKIP() << "this job has only one physical copy";
  if (can_spoil) {
    const std::uint8_t wrong = values.back() ^ (1 + context.rank());
    auto* last =
        static_cast<std::uint8_t*>(const_cast<void*>(store.get("w", last_device()).data())) +
        values.size() - 1;
    context.memory().copy(Array::borrow(last, DType::u8, {}, last_device()),
                          Array::borrow(&wrong, DType::u8, {}));
  }
  const VerifyReport spoiled = store.verify();
  EXPECT_EQ(spoiled.digest, sound.digest);
  EXPECT_THAT(spoiled.mismatches, Each(::testing::Field(&VerifyReport::Mismatch::name, "w")));
  if (can_spoil) {
    EXPECT_THAT(spoiled.mismatches,
                Contains(VerifyReport::Mismatch{"w", context.rank(), last_device().index()}));
  }
}

TEST_F(Broadcasts, SendALargeTiedArrayOnce) {
  const Bytes values = pattern(mebibyte, 1);
  const Array square = Array::borrow(values).reshape({1024, 1024});
  store.broadcast({{"a", square}, {"b", square}, {"turned", square.transpose()}}, 0);
  EXPECT_EQ(store.get("a").data(), store.get("b").data());
  EXPECT_TRUE(holds("b", square));
  EXPECT_TRUE(holds("turned", square.transpose()));
}

}  // namespace
}  // namespace repliq::test
