#include "training/fixture.hpp"

namespace repliq::test {
namespace {

class LentBroadcasts : public TrainingTest, public ::testing::WithParamInterface<Sync> {
 protected:
  /// Large and small, strided, tied and empty.
  WorkingCopy lend(Device device) {
    const Array tied = zeros(DType::f32, {30'001}, device);
    return {context,
            {{"embedding", tied},
             {"head", tied},
             {"transposed", zeros(DType::f16, {130, 301}, device).transpose()},
             {"column", zeros(DType::i8, {77, 3}, device).select(1, 1)},
             {"empty", zeros(DType::f32, {0}, device)},
             {"scalar", zeros(DType::f64, {}, device)}}};
  }
  static Doubles values_of(const Array& array, int seed) {
    Doubles values(array.elements());
    for (std::size_t at = 0; at < values.size(); ++at)
      values[at] = static_cast<double>((at + seed) % 113);
    return values;
  }
  void write_all(const WorkingCopy& copy, int seed) {
    for (const auto& [name, array] : copy.arrays()) {
      const Doubles values = values_of(array, seed);
      const Array dense = zeros(array.dtype(), array.shape(), array.device());
      if (!values.empty()) write(dense, values);
      context.memory().copy(array, dense);
    }
  }
  void expect_all(const WorkingCopy& copy, int seed) {
    for (const auto& [name, array] : copy.arrays()) {
      if (array.bytes() > 0) EXPECT_TRUE(read(array) == values_of(array, seed)) << name;
    }
  }

  Store store{context, "test", {.mode = GetParam()}};
};

INSTANTIATE_TEST_SUITE_P(Modes, LentBroadcasts, ::testing::Values(Sync::immediate, Sync::lazy));

TEST_P(LentBroadcasts, FillEveryRanksArraysAndTheStoreFromAnyRoot) {
  for (const Device device : {context.device(0), last_device()}) {
    WorkingCopy copy = lend(device);
    for (const int root : {0, last_rank()}) {
      const int seed = static_cast<int>(store.version());
      write_all(copy, context.rank() == root ? seed : 50);
      EXPECT_EQ(copy.broadcast(store, root).version, seed + 1);
      EXPECT_EQ(store.writer(), root);
      expect_all(copy, seed);
      expect_all(store.checkout(last_device()), seed);
      EXPECT_THAT(store.verify().mismatches, IsEmpty());
    }
  }
}

TEST_P(LentBroadcasts, FillARankThatLendsOnlySomeOfTheArrays) {
  WorkingCopy all = lend(context.device(0));
  WorkingCopy some(context, {{"transposed", all["transposed"]}});
  write_all(all, context.rank());
  (context.rank() == 0 ? all : some).broadcast(store);
  expect_all(some, 0);
  EXPECT_EQ(read(all["scalar"])[0], context.rank());
}

TEST_P(LentBroadcasts, WriteNothingIfOneRanksArrayDiffers) {
  NEEDS_RANKS(2);
  const bool is_odd = context.rank() == last_rank();
  WorkingCopy copy(context, {{"a", zeros(DType::f32, {5}, context.device(0))},
                             {"b", zeros(DType::f32, {is_odd ? 6 : 5}, context.device(0))}});
  write_all(copy, context.rank());
  EXPECT_THAT(message_of<AgreedError>([&] { copy.broadcast(store); }), HasSubstr("array \"b\""));
  EXPECT_EQ(store.version(), 0);
  EXPECT_TRUE(copy.valid());
  expect_all(copy, context.rank());
}

}  // namespace
}  // namespace repliq::test
