// Each wait and each hold in a cast, a commit of shards and the read of a box.

#include "gpu/strict.hpp"

namespace repliq::test {
namespace {

class StrictShards : public Strict {
 protected:
  StrictShards() : Strict({.nccl = false, .bucket_bytes = 64 * kibibyte}) {}

  /// Two shards that overlap, whose writes are still queued.
  void commit_busy(const CommitOptions& options = {}) {
    const Array values = busy(DType::f32).reshape({200, 200});
    store.commit_shards({{"w", values.slice(1, 0, 120), {200, 200}, {0, 0}},
                         {"w", values.slice(1, 100, 200), {200, 200}, {0, 100}}},
                        home.get(), options);
    free_what_can_be();
  }
  /// One array on the GPU, whose copy is still queued.
  void set_busy() { store.set("w", busy(DType::f32).reshape({200, 200}), home.get()); }

  Store store{context, "test", {.mode = Sync::lazy}};
  const Box rows{{10, 0}, {50, 200}};
  const Box columns{{0, 50}, {200, 100}};
};

TEST_F(StrictShards, ABoxIsReadyWhenItIsRead) {
  const SharedFolder folder;
  for (const Box& box : {rows, columns}) {
    for (const bool is_sharded : {true, false}) {
      is_sharded ? commit_busy() : set_busy();
      const Array values = store.snapshot().get_box("w", box, device);
      peek(values, side);
      side.finish();
      EXPECT_THAT(read_back(context, values), Each(1));
      is_sharded ? commit_busy() : set_busy();
      peek(store.snapshot().get_box("w", box, other_device, on_other_device.get()),
           on_other_device);
      is_sharded ? commit_busy() : set_busy();
      save(store, folder / "");
    }
  }
}

TEST_F(StrictShards, APullFollowsTheCommitAndItsCast) {
  for (const Box& box : {rows, columns}) {
    for (const DType dtype : {DType::f32, DType::f64}) {
      const Array target = ready(DType::f32, element_count(box.shape)).reshape(box.shape);
      WorkingCopy copy = WorkingCopy::of_shards(context, {{"w", target, {200, 200}, box.start}});
      commit_busy({.dtype = dtype});
      copy.pull(store, side.get(), {.cast = true});
      store.erase("w");
      free_what_can_be();
      EXPECT_THAT(read_back(context, target, side.get()), Each(1));
    }
  }
}

TEST(ShardCosts, ACastTakesAtMostTwoBucketsOfTheGpu) {
  constexpr std::int64_t bucket = 2 * mebibyte;
  Context context({.nccl = false, .bucket_bytes = bucket});
  Store store(context, "test", {.mode = Sync::lazy});
  const Array memory = context.memory().allocate(DType::f32, {64, mebibyte / 8}, context.device(0));
  context.memory().fill(memory, 1);
  std::vector<Shard> shards{{"large", memory.slice(0, 0, 32), {32, mebibyte / 8}, {0, 0}}};
  for (int row = 32; row < 64; ++row)
    shards.push_back({std::to_string(row), memory.select(0, row), {mebibyte / 8}, {0}});
  sim::take_peak_device_bytes();
  for (int version = 0; version < 3; ++version)
    store.commit_shards(shards, {}, {.dtype = DType::bf16});
  EXPECT_THAT(store.verify().mismatches, IsEmpty());
  EXPECT_LE(sim::take_peak_device_bytes(), memory.bytes() + 2 * bucket);
  EXPECT_LE(context.memory().host_replica_stats().live_bytes, memory.bytes() / 2);
}

}  // namespace
}  // namespace repliq::test
