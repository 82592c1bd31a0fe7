#include <numeric>
#include <random>

#include "core/byte_layout.hpp"
#include "device/host/kernels.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

std::vector<int> counting(int count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

std::vector<int> gathered(const Array& array) {
  std::vector<int> values(array.elements());
  detail::gather_bytes(reinterpret_cast<std::byte*>(values.data()),
                       static_cast<const std::byte*>(array.data()), detail::byte_layout(array));
  return values;
}

TEST(DTypes, HaveTheNamesAndWidthsOfSafetensors) {
  const std::map<std::size_t, std::vector<std::string>> names_by_width{
      {4, {"F4"}},
      {6, {"F6_E2M3", "F6_E3M2"}},
      {8, {"BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"}},
      {16, {"I16", "U16", "F16", "BF16"}},
      {32, {"I32", "U32", "F32"}},
      {64, {"C64", "F64", "I64", "U64"}}};
  int count = 0;
  for (const auto& [width, names] : names_by_width) {
    for (const std::string& name : names) {
      EXPECT_EQ(bits(parse_dtype(name).value()), width) << name;
      EXPECT_EQ(to_string(parse_dtype(name).value()), name);
      ++count;
    }
  }
  EXPECT_EQ(count, detail::dtype_count);
  EXPECT_EQ(parse_dtype("BF16"), DType::bf16);
  EXPECT_EQ(parse_dtype("F8_E4M3"), DType::f8_e4m3);
  EXPECT_EQ(parse_dtype("f32"), std::nullopt);
  EXPECT_EQ(to_string(dtype_of<const std::int16_t>()), "I16");
  EXPECT_EQ(to_string(dtype_of<double>()), "F64");
}

TEST(Shapes, ScalarsAndEmptyArraysAreOrdinary) {
  EXPECT_EQ(byte_size(DType::f64, {}), 8);
  EXPECT_EQ(byte_size(DType::f32, {3, 0, 5}), 0);
  EXPECT_EQ(byte_size(DType::f32, {1L << 40, 1L << 40, 0}), 0);
  EXPECT_EQ(byte_size(DType::f6_e2m3, {4}), 3);
  EXPECT_EQ(element_count({2, 1, 2, 1, 2, 1, 2, 1, 2}), 32);
  EXPECT_TRUE(Array::borrow(static_cast<void*>(nullptr), DType::f32, {0}));
  EXPECT_FALSE(Array());
}

TEST(Shapes, BadOnesAreRefused) {
  EXPECT_THAT(message_of([] {
                byte_size(DType::u8, {2, -1});
              }),
              HasSubstr("[2, -1] has a negative"));
  EXPECT_THAT(message_of([] {
                byte_size(DType::u8, {1L << 32, 1L << 32});
              }),
              HasSubstr("overflows"));
  EXPECT_THAT(message_of([] { byte_size(DType::f64, {1L << 60}); }), HasSubstr("overflows"));
  EXPECT_THAT(message_of([] { byte_size(DType::f4, {3}); }), HasSubstr("F4[3] is not a whole"));
}

TEST(Views, ShowTheRightValues) {
  std::vector<int> values = counting(12);
  const Array matrix = Array::borrow(values).reshape({3, 4});
  EXPECT_EQ(matrix.strides(), Strides({4, 1}));
  EXPECT_THAT(gathered(matrix.select(1, 2)), ElementsAre(2, 6, 10));
  EXPECT_THAT(gathered(matrix.slice(-1, 1, 4, 2)), ElementsAre(1, 3, 5, 7, 9, 11));
  EXPECT_THAT(gathered(matrix.transpose().slice(0, 0, 2)), ElementsAre(0, 4, 8, 1, 5, 9));
  EXPECT_THAT(matrix.slice(0, 1, 2).values<int>(), ::testing::SizeIs(4));
  EXPECT_EQ(matrix.select(0, 2).select(0, 3).values<int>()[0], 11);
  EXPECT_TRUE(matrix.transpose().transpose().contiguous());
  EXPECT_EQ(matrix.slice(1, 2, 2).bytes(), 0);
  EXPECT_THAT(gathered(Array::borrow(&values[3], DType::i32, {2, 3}, {}, {0, -1})),
              ElementsAre(3, 2, 1, 3, 2, 1));
}

TEST(Views, GatherLikeNestedLoops) {
  std::mt19937 random(1);
  std::vector<int> values = counting(4 * 5 * 6);
  for (int round = 0; round < 300; ++round) {
    Array view = Array::borrow(values).reshape({4, 5, 6});
    for (int step = 0; step < 3; ++step) {
      const int dim = static_cast<int>(random() % 3);
      const std::int64_t extent = view.shape()[dim];
      view = random() % 2 == 0 ? view.transpose(dim, (dim + 1) % 3)
                               : view.slice(dim, static_cast<int>(random() % extent), extent,
                                            static_cast<int>(1 + random() % 2));
    }
    std::vector<int> expected;
    const Strides strides = view.strides();
    for (int i = 0; i < view.shape()[0]; ++i) {
      for (int j = 0; j < view.shape()[1]; ++j) {
        for (int k = 0; k < view.shape()[2]; ++k) {
          expected.push_back(static_cast<const int*>(
              view.data())[i * strides[0] + j * strides[1] + k * strides[2]]);
        }
      }
    }
    ASSERT_EQ(gathered(view), expected);
  }
}

TEST(Views, OfSubByteTypesKeepBytesWhole) {
  Bytes bytes(12);
  const Array packed = Array::borrow(bytes.data(), DType::f4, {4, 6});
  EXPECT_EQ(packed.slice(1, 2, 6).bytes(), 8);
  EXPECT_EQ(packed.select(0, 1).data(), &bytes[3]);
  EXPECT_THAT(message_of([&] { packed.transpose(); }), HasSubstr("split a byte"));
  EXPECT_THAT(message_of([&] { packed.slice(1, 1, 3); }), HasSubstr("start inside a byte"));
}

TEST(Views, BadOnesAreRefused) {
  const std::vector<int> values = counting(6);
  const Array matrix = Array::borrow(values).reshape({2, 3});
  EXPECT_THAT(message_of([&] { matrix.select(2, 0); }), HasSubstr("I32[2, 3] has no dimension 2"));
  EXPECT_THAT(message_of([&] { matrix.select(0, 2); }), HasSubstr("index 2 is outside"));
  EXPECT_THAT(message_of([&] { matrix.slice(1, 1, 4); }), HasSubstr("cannot slice 1:4:1"));
  EXPECT_THAT(message_of([&] { matrix.permute({0, 0}); }), HasSubstr("each dimension"));
  EXPECT_THAT(message_of([&] { matrix.reshape({4}); }), HasSubstr("cannot reshape"));
  EXPECT_THAT(message_of([&] { matrix.transpose().reshape({6}); }), HasSubstr("strided"));
  EXPECT_THAT(message_of([&] { matrix.values<float>(); }),
              HasSubstr("cannot read I32[2, 3] as F32"));
  EXPECT_THAT(message_of([&] { matrix.mutable_data(); }), HasSubstr("read-only"));
  EXPECT_THAT(message_of([&] {
                Array::borrow(values.data(), DType::i32, {6}, {}, {1, 1});
              }),
              HasSubstr("do not go with"));
  EXPECT_THAT(message_of([&] { Array::borrow(static_cast<void*>(nullptr), DType::i32, {6}); }),
              HasSubstr("null pointer"));
}

}  // namespace
}  // namespace repliq::test
