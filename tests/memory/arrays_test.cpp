#include <cmath>
#include <set>

#include "memory/fixture.hpp"

namespace repliq::test {
namespace {

using Arrays = MemoryTest;

TEST_F(Arrays, ComeInEachKindAndOrderAndZeroed) {
  for (const MemoryKind kind : {MemoryKind::device, MemoryKind::host, MemoryKind::pinned}) {
    memory.fill(memory.allocate(DType::f32, {6}, device, {}, {.kind = kind}), 7);
    const Array array =
        memory.allocate(DType::f32, {2, 3}, device, {},
                        {.zeroed = true, .kind = kind, .order = Order::column_major});
    EXPECT_EQ(array.device(), kind == MemoryKind::device ? device : Device{});
    EXPECT_EQ(array.strides(), Strides({1, 2}));
    EXPECT_EQ(read(array), Floats(6, 0));
    EXPECT_EQ(memory.allocator(device, kind).stats().live_bytes, 256);
  }
}

TEST_F(Arrays, CopyBetweenAnyPlacesAndStrides) {
  const std::vector<std::pair<Device, MemoryKind>> places{
      {device, MemoryKind::device},
      {context.devices().back(), MemoryKind::device},
      {device, MemoryKind::host},
      {device, MemoryKind::pinned}};
  const Array values = counting({3, 4});
  const auto make = [&](const auto& place, bool strided) {
    const Array whole = memory.allocate(DType::f32, {3, strided ? 8 : 4}, place.first, {},
                                        {.zeroed = true, .kind = place.second});
    return std::pair(whole, strided ? whole.slice(1, 1, 8, 2) : whole);
  };
  for (int choice = 0; choice < 64; ++choice) {
    const Array source = make(places[choice % 4], (choice & 16) != 0).second;
    const auto [whole, target] = make(places[choice / 4 % 4], (choice & 32) != 0);
    memory.copy(source, values);
    memory.copy(target, source);
    ASSERT_EQ(read(target), read(values)) << choice;
    if (!target.contiguous()) EXPECT_THAT(read(whole.slice(1, 0, 8, 2)), Each(0)) << choice;
  }
}

TEST_F(Arrays, CopyOntoThemselves) {
  const Array line = counting({5});
  memory.copy(line.slice(0, 1, 5), line.slice(0, 0, 4));
  EXPECT_THAT(read(line), ElementsAre(0, 0, 1, 2, 3));
  const Array square = counting({2, 2});
  memory.copy(square, square.transpose());
  EXPECT_THAT(read(square), ElementsAre(0, 2, 1, 3));
}

TEST_F(Arrays, RefuseACopyThatDoesNotFitAndChangeNothing) {
  const Array target = counting({2});
  EXPECT_EQ(message_of([&] { memory.copy(target, counting({3})); }),
            "cannot copy F32[3] into F32[2]");
  EXPECT_THAT(message_of([&] { memory.convert(target, on(device, Bytes(3))); }),
              HasSubstr("shapes differ"));
  const Floats fixed(2);
  EXPECT_THAT(message_of([&] { memory.copy(Array::borrow(fixed), target); }),
              HasSubstr("read-only"));
  EXPECT_THAT(message_of([&] { memory.fill(Array::borrow(fixed), 1); }), HasSubstr("read-only"));
  EXPECT_THAT(message_of([&] { memory.fill({}, 1); }), HasSubstr("no array"));
  EXPECT_THAT(read(target), ElementsAre(0, 1));
}

TEST_F(Arrays, FillOnlyTheElementsOfAView) {
  const Array matrix = counting({2, 3});
  memory.fill(matrix.select(1, 1), -2.5);
  EXPECT_THAT(read(matrix), ElementsAre(0, -2.5, 2, 3, -2.5, 5));

  const Array bytes = on(device, Bytes(40, 9));
  auto* unaligned = static_cast<std::byte*>(bytes.mutable_data()) + 1;
  const Array longs = Array::borrow(unaligned, DType::i64, {2}, device, {2});
  memory.fill(longs, 0x010203040506);
  EXPECT_THAT(read<std::int64_t>(longs), Each(0x010203040506));
  EXPECT_EQ(std::ranges::count(read<std::uint8_t>(bytes), 9), 24);
}

TEST_F(Arrays, FillWithWhatTheDtypeCanHold) {
  const auto filled = [&](DType dtype, double value) {
    const Array array =
        memory.allocate(dtype, {static_cast<std::int64_t>(512 / bits(dtype))}, device);
    memory.fill(array, value);
    return read<std::uint16_t>(array);
  };
  EXPECT_THAT(filled(DType::bf16, 1), Each(0x3f80));
  EXPECT_THAT(filled(DType::f16, -2), Each(0xc000));
  EXPECT_THAT(filled(DType::i8, -128), Each(0x8080));
  EXPECT_THAT(filled(DType::boolean, 1), Each(0x0101));
  EXPECT_THAT(filled(DType::f4, 0), Each(0));
  for (const auto& bad : std::vector<std::pair<DType, double>>{{DType::u8, 256},
                                                               {DType::u32, -1},
                                                               {DType::i32, 0.5},
                                                               {DType::i64, 0x1p63},
                                                               {DType::i16, NAN},
                                                               {DType::boolean, 2},
                                                               {DType::f8_e4m3, 1}}) {
    EXPECT_THAT(message_of([&] { filled(bad.first, bad.second); }), HasSubstr("cannot fill"));
  }
}

TEST_F(Arrays, ConvertWithRoundingAndSaturation) {
  const Array source = on(device, Floats{-300, -1.5, 0, 1.00390625, 1.01171875, 1e9, NAN});
  const auto as = [&](DType dtype, const Array& from) {
    Array target = memory.allocate(dtype, from.shape(), device);
    memory.convert(target, from);
    return target;
  };
  EXPECT_THAT(read<std::int8_t>(as(DType::i8, source)), ElementsAre(-128, -1, 0, 1, 1, 127, 0));
  EXPECT_THAT(read<std::uint8_t>(as(DType::boolean, source)), ElementsAre(1, 1, 0, 1, 1, 1, 1));
  EXPECT_THAT(read<double>(as(DType::f64, as(DType::bf16, source.slice(0, 3, 5)))),
              ElementsAre(1, 1.015625));
  EXPECT_THAT(read(as(DType::f32, as(DType::f16, source.slice(0, 1, 6, 4)))),
              ElementsAre(-1.5, INFINITY));
  const std::vector<std::int64_t> large{(1L << 60) + 1};
  EXPECT_THAT(read<std::uint64_t>(as(DType::u64, on(device, large))), ElementsAre(large[0]));
  EXPECT_THAT(message_of([&] { as(DType::f8_e4m3, source); }), HasSubstr("only bool, integers"));

  const Array matrix = counting({2, 2});
  memory.convert(matrix.select(1, 0), on(device, std::vector<int>{8, 9}));
  EXPECT_THAT(read(matrix), ElementsAre(8, 1, 9, 3));
}

TEST_F(Arrays, HaveDigestsThatDependOnTheirValuesAlone) {
  const Array turned = counting({30, 50}).transpose();
  const std::vector<Array> arrays{turned, memory.clone(turned, device), memory.clone(turned, {}),
                                  counting({50, 30})};
  const std::vector<std::uint64_t> digests = memory.digests(arrays);
  EXPECT_THAT(digests, ElementsAre(digests[2], digests[2], digests[0], ::testing::Ne(digests[0])));
}

TEST_F(Arrays, HaveChecksumsThatEveryKindOfChangeMoves) {
  const Floats zeros((2 * mebibyte + 300) / sizeof(float));
  std::vector<Array> arrays{on(device, zeros)};
  const std::size_t piece = mebibyte / sizeof(float);
  // One value anywhere, and pairs of signs that a plain sum, or one of rows or pieces, would miss.
  for (const std::size_t first : {0UL, 1UL, 64UL, piece, 2 * piece, zeros.size() - 1}) {
    for (const std::size_t gap : {0UL, 2UL, 64UL * 3, piece + 5}) {
      Floats changed = zeros;
      changed[first] = changed[(first + gap) % zeros.size()] = -0.0F;
      arrays.push_back(on(device, changed));
    }
  }
  const std::vector<std::uint64_t> sums = memory.checksums(arrays).get();
  EXPECT_EQ(std::set(sums.begin(), sums.end()).size(), arrays.size());
  EXPECT_EQ(memory.checksums(arrays, {}, 3).get(), sums);
}

TEST_F(Arrays, AreCollectedOnceAndThenInvalid) {
  Store store(context, "test");
  const Array array = memory.allocate(DType::f32, {100}, device, {}, {.zeroed = true});
  const Array view = array.slice(0, 0, 10);
  store.broadcast({{"w", array}}, 0);
  const Array replica = store.get("w");
  const std::size_t live = allocator.stats().live_bytes;
  EXPECT_EQ(memory.collect({view, replica, Array()}), 0);
  EXPECT_EQ(memory.collect({array, array}), 400);
  EXPECT_EQ(allocator.stats().live_bytes, live - 512);
  EXPECT_FALSE(view.valid());
  const Error error = thrown_by([&] { read(view); });
  EXPECT_EQ(error.code(), ErrorCode::expired);
  EXPECT_STREQ(error.what(), "F32[10] has been collected");
  EXPECT_EQ(read(replica), Floats(100));
}

TEST_F(Arrays, HaveTheirCopiesMeasuredByDeviceAndDirection) {
  const Array array = on(device, Floats(1000));
  read(array);
  read(array);
  const Bandwidth up = memory.bandwidth(device, Direction::host_to_device);
  const Bandwidth down = memory.bandwidth(
      device, device.is_host() ? Direction::host_to_host : Direction::device_to_host);
  EXPECT_EQ(up.bytes, device.is_host() ? 0 : 4000);
  EXPECT_EQ(down.copies, device.is_host() ? 3 : 2);
  EXPECT_DOUBLE_EQ(down.bytes_per_second(), 4000e9 * down.copies / down.time.count());
  memory.reset_bandwidth();
  EXPECT_EQ(memory.bandwidth(device, Direction::device_to_host).bytes_per_second(), 0);
  EXPECT_EQ(memory.bandwidth(device, Direction::host_to_host).copies, 0);
}

}  // namespace
}  // namespace repliq::test
