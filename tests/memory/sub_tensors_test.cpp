#include <random>

#include "memory/fixture.hpp"

namespace repliq::test {
namespace {

using Offsets = std::vector<std::int64_t>;

class SubTensorsTest : public MemoryTest {
 protected:
  SubTensorsTest() : MemoryTest({.sub_tensor_cache = 64 * kibibyte}) {}

  /// Nothing reads its elements.
  Array layout(const Shape& shape, const Strides& strides = {}) {
    return Array::borrow(this, DType::f32, shape, device, strides);
  }
  Offsets offsets(const Array& array, const Dims& kept) {
    const SubTensors all = memory.sub_tensors(array, kept);
    EXPECT_EQ(all.device_offsets.device(), array.device());
    const auto on_host = all.offsets.values<std::int64_t>();
    EXPECT_THAT(read<std::int64_t>(all.device_offsets), ::testing::ElementsAreArray(on_host));
    return {on_host.begin(), on_host.end()};
  }
};

TEST_F(SubTensorsTest, MatchTheKnownCases) {
  const Array cube = counting({2, 3, 4});
  EXPECT_THAT(read(cube.sub_tensor({1, 0}, 1)), ElementsAre(1, 5, 9, 13, 17, 21));
  EXPECT_THAT(read(cube.sub_tensor({0, -1}, 1)), ElementsAre(4, 5, 6, 7, 16, 17, 18, 19));
  EXPECT_EQ(memory.sub_tensors(cube, {0, 1}).strides, Strides({12, 4}));
  EXPECT_THAT(offsets(cube, {0, 1}), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(offsets(cube, {2, 0}), ElementsAre(0, 4, 8));
  EXPECT_THAT(offsets(cube, {1, 2, 2}), ElementsAre(0, 12));
  EXPECT_EQ(layout({3, 4, 5, 6}).sub_tensor_count({1, 3}), 15);
  EXPECT_EQ(memory.sub_tensors(layout({5, 4, 1}), {0, 1}).shape, Shape({5, 4}));
  EXPECT_EQ(memory.sub_tensors(layout({5, 2}), {0}).shape, Shape({5}));
  EXPECT_EQ(memory.sub_tensors(cube, {1}, {}, {.keep_unit_dims = true}).shape, Shape({1, 3, 1}));

  Offsets expected(32);
  std::iota(expected.begin(), expected.begin() + 16, 0);
  std::iota(expected.begin() + 16, expected.end(), 80);
  EXPECT_EQ(offsets(layout({2, 1, 4, 4}, {80, 16, 4, 1}), {1}), expected);
}

TEST_F(SubTensorsTest, TreatWholeScalarAndEmptyArraysAsOrdinary) {
  for (const Dims& all : {Dims{}, Dims{0, 1}}) {
    EXPECT_THAT(offsets(layout({2, 3}), all), ElementsAre(0));
    EXPECT_EQ(layout({2, 3}).sub_tensor(all, 0).shape(), Shape({2, 3}));
  }
  EXPECT_THAT(offsets(layout({}), {}), ElementsAre(0));
  EXPECT_THAT(offsets(layout({0, 3}), {1}), IsEmpty());
  EXPECT_EQ(layout({0, 3}).sub_tensor({0}, 2).elements(), 0);
}

TEST_F(SubTensorsTest, NameADimensionOrIndexOutOfRange) {
  const Array matrix = layout({2, 3});
  EXPECT_EQ(message_of([&] { memory.sub_tensors(matrix, {2}); }), "F32[2, 3] has no dimension 2");
  EXPECT_EQ(message_of([&] { matrix.sub_tensor({0, -3}, 0); }), "F32[2, 3] has no dimension -3");
  for (const int index : {-1, 3}) {
    EXPECT_THAT(message_of([&] { matrix.sub_tensor({0, 0}, index); }), HasSubstr("it has 3"));
  }
  EXPECT_THROW(memory.sub_tensors(layout({1L << 50, 1}, {0, 0}), {1}), OutOfMemory);
  EXPECT_EQ(memory.sub_tensor_cache_stats(device).entries, 0);
}

TEST_F(SubTensorsTest, EqualBruteForceOnRandomLayouts) {
  std::mt19937 random(3);
  for (int round = 0; round < 200; ++round) {
    Offsets shape(random() % 6);
    Offsets strides;
    Offsets kept;
    for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      shape[dim] = 1 + random() % 4;
      strides.push_back(static_cast<int>(random() % 41) - 20);
      if (random() % 2 == 0 || (dim + 1 == std::ssize(shape) && kept.empty())) kept.push_back(dim);
    }
    const Array array = layout(shape, strides);
    // The first elements of the sub-tensors, in row-major order.
    Offsets expected;
    for (std::int64_t element = 0; element < array.elements(); ++element) {
      std::int64_t offset = 0;
      bool first = true;
      for (std::int64_t dim = std::ssize(shape), rest = element; dim-- > 0; rest /= shape[dim]) {
        offset += rest % shape[dim] * strides[dim];
        first &= rest % shape[dim] == 0 || std::ranges::count(kept, dim) == 0;
      }
      if (first) expected.push_back(offset);
    }
    std::ranges::shuffle(kept, random);
    ASSERT_EQ(offsets(array, kept), expected) << to_string(Dims(shape)) << to_string(Dims(kept));
    ASSERT_EQ(array.sub_tensor(kept, std::ssize(expected) - 1).data(),
              static_cast<const float*>(array.data()) + expected.back());
  }
}

TEST_F(SubTensorsTest, ShareOneEntryHoweverTheDimensionsAreListed) {
  const Array cube = layout({2, 3, 4});
  const void* table = memory.sub_tensors(cube, {1, 2}).device_offsets.data();
  EXPECT_EQ(memory.sub_tensors(cube, {-1, 1}).device_offsets.data(), table);
  const SubTensorCacheStats stats = memory.sub_tensor_cache_stats(device);
  EXPECT_EQ(std::tuple(stats.entries, stats.hits, stats.misses), std::tuple(1, 1, 1));
}

TEST_F(SubTensorsTest, StayBoundedAndOutliveAPurge) {
  const SubTensors held = memory.sub_tensors(layout({3, 7}), {1});
  const int requests = device.is_host() ? 100'000 : 1000;
  for (int i = 0; i < requests; i += 2) {
    memory.sub_tensors(layout({4, 9}), {1});
    memory.sub_tensors(layout({5, 10 + i}), {1});
    ASSERT_LE(memory.sub_tensor_cache_stats(device).bytes, 64 * kibibyte);
  }
  EXPECT_EQ(memory.sub_tensor_cache_stats(device).hits, requests / 2 - 1);
  EXPECT_LE(allocator.stats().live_bytes, 64 * kibibyte);
  EXPECT_EQ(offsets(layout({20'000, 2}), {1}).back(), 39'998);  // Too large to be kept.
  EXPECT_GT(memory.sub_tensor_cache_stats(device).entries, 10);

  memory.purge_sub_tensors();
  EXPECT_EQ(memory.sub_tensor_cache_stats(device).bytes, 0);
  EXPECT_EQ(allocator.stats().live_bytes, 256);
  EXPECT_THAT(read<std::int64_t>(held.device_offsets), ElementsAre(0, 7, 14));
}

}  // namespace
}  // namespace repliq::test
