#include <random>

#include <hwy/targets.h>

#include "codec/chunk.hpp"
#include "device/host/host_backend.hpp"
#include "device/host/kernels.hpp"
#include "support/kernel_codec.hpp"
#include "support/values.hpp"
#include "support/weights.hpp"

namespace repliq::test {
namespace {

using detail::block_elements;
using detail::Coding;
using detail::ElementType;
using Code = std::vector<std::byte>;

class Codec : public ::testing::Test {
 protected:
  ~Codec() override { hwy::SetSupportedTargetsForTest(0); }

  /// A copy that is aligned as a replica is.
  template <class T>
  detail::Bytes hold(const std::vector<T>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    const detail::Block& block = blocks_.emplace_back(pools.pinned().allocate(bytes.size()));
    std::ranges::copy(bytes, block.data());
    return block.bytes().first(bytes.size());
  }

  /// Expects the host and the GPU to write the same code, and each to get the values from it.
  template <class T>
  Code round_trip(ElementType type, const std::vector<T>& old, const std::vector<T>& now) {
    const detail::Bytes values = hold(now);
    const detail::StepJob job{type, values.size(), values.data(), hold(old).data()};
    Code code(job.bytes + 8 * job.blocks());
    const detail::CodingResult result = detail::encode_steps_on_host(job, code);
    code.resize(result.bytes);
    EXPECT_EQ(result.digest, detail::digest_bytes(values));
    EXPECT_TRUE(encode_as_on_gpu(job) == std::pair(code, result.digest));
    EXPECT_LE(code.size(), job.bytes + 4 * job.blocks() + 3);

    const detail::Bytes on_host = hold(pattern(job.bytes, 9));
    EXPECT_EQ(detail::decode_steps_on_host({type, job.bytes, on_host.data(), job.base}, code),
              result.digest);
    EXPECT_TRUE(std::ranges::equal(on_host, values));
    const bool in_place = random() % 2 == 0;
    const detail::Bytes on_gpu = in_place ? hold(old) : hold(pattern(job.bytes, 9));
    EXPECT_EQ(decode_as_on_gpu(
                  {type, job.bytes, on_gpu.data(), in_place ? on_gpu.data() : job.base}, code),
              result.digest);
    EXPECT_TRUE(std::ranges::equal(on_gpu, values));
    blocks_.clear();
    return code;
  }

  /// Codes a chunk as a sender does, and expects to get it back unless it stays raw.
  template <class T>
  detail::ChunkHeader send(DType dtype, const std::vector<T>& now, const std::vector<T>& old = {}) {
    detail::Chunk chunk{hold(now), {}, detail::element_type(dtype)};
    if (!old.empty()) chunk.base.start = {std::shared_ptr<void>(), hold(old).data()};
    const detail::Bytes out = hold(now);
    const detail::ChunkHeader header = detail::encode_chunk(pools, chunk, out);
    if (header.coding == Coding::raw) return header;
    const detail::Bytes values = std::exchange(chunk.bytes, hold(pattern(out.size(), 9)));
    EXPECT_TRUE(detail::decode_chunk(pools, chunk, header, out.first(header.bytes)));
    EXPECT_TRUE(std::ranges::equal(chunk.bytes, values));

    // A flipped bit is noticed, unless it is one that fills up a word.
    for (int round = 0; round < 20; ++round) {
      const std::size_t bit = random() % (8 * (round % 2 == 0 ? 16 : header.bytes));
      out[bit / 8] ^= std::byte{1} << bit % 8;
      if (detail::decode_chunk(pools, chunk, header, out.first(header.bytes)))
        EXPECT_TRUE(std::ranges::equal(chunk.bytes, values));
      out[bit / 8] ^= std::byte{1} << bit % 8;
    }
    EXPECT_FALSE(detail::decode_chunk(pools, chunk, header, out.first(header.bytes - 1)));
    return header;
  }

  /// Moves `changes` elements at random, by amounts of up to `bits` bits.
  Bytes moved(Bytes values, std::size_t width, std::size_t changes, unsigned bits) {
    const std::size_t count = values.size() / width;
    for (std::size_t change = 0; change < changes; ++change) {
      std::uint8_t* element =
          &values[(changes >= count ? change % count : random() % count) * width];
      std::uint64_t value = 0;
      std::memcpy(&value, element, width);
      const std::uint64_t step = random() >> (63 - random() % bits) | 1;
      value += random() % 2 == 0 ? step : -step;
      std::memcpy(element, &value, width);
    }
    return values;
  }

  detail::Pools pools{detail::make_host_backend(1), nullptr, {}, detail::Log(0, LogLevel::off)};
  std::mt19937_64 random{5};

 private:
  std::vector<detail::Block> blocks_;
};

TEST_F(Codec, StepsHaveTheDocumentedLayout) {
  const std::vector<std::uint16_t> old(block_elements + 64, 0x3f80);
  std::vector<std::uint16_t> now = old;
  now[block_elements + 3] += 1;
  now[block_elements + 40] -= 1;
  const Code code = round_trip(detail::element_type(DType::bf16), old, now);
  std::vector<std::uint32_t> words(code.size() / 4);
  std::memcpy(words.data(), code.data(), code.size());
  // The gaps 3 and 36 have order 4, so they are 1 with 0011, and 100 with 0100. Two signs follow.
  EXPECT_THAT(words, ElementsAre(0, 0x0001'0001, 0x81'81'007f, 2, 0, 0b1'001'1, 0b0'1'0100'0011));
}

TEST_F(Codec, StepsRebuildEveryDTypeAtEveryLengthWithEveryInstructionSet) {
  const auto targets = hwy::SupportedAndGeneratedTargets();
  const std::array<std::size_t, 9> lengths{1,
                                           63,
                                           64,
                                           257,
                                           3001,
                                           block_elements - 1,
                                           block_elements,
                                           block_elements + 1,
                                           2 * block_elements + 9};
  for (int index = 0; index < detail::dtype_count; ++index) {
    const ElementType type = detail::element_type(static_cast<DType>(index));
    for (std::size_t round = 0; round < lengths.size(); ++round) {
      hwy::SetSupportedTargetsForTest(targets[random() % targets.size()]);
      const std::size_t count = lengths[round];
      const std::array<std::size_t, 5> changes{0, 1, count / 100, count / 2, count};
      Bytes old = pattern(count * type.bytes, random());
      // Exponents close together, as those of weights are.
      for (std::size_t at = type.bytes - 1; round % 2 == 0 && at < old.size(); at += type.bytes)
        old[at] = (old[at] & 0x87) | 0x38;
      SCOPED_TRACE(fmt::format("{}, {} elements", to_string(static_cast<DType>(index)), count));
      round_trip(type, old,
                 moved(old, type.bytes, changes[(round + index) % 5], 1 + random() % type.bits()));
    }
  }
}

TEST_F(Codec, StepsGoFromAnySpecialValueToAnyOther) {
  for (const DType dtype :
       {DType::f8_e4m3, DType::f16, DType::bf16, DType::f32, DType::f64, DType::i64}) {
    const ElementType type = detail::element_type(dtype);
    const std::uint64_t sign = std::uint64_t{1} << (type.bits() - 1);
    const std::uint64_t infinity = sign - (std::uint64_t{1} << type.mantissa_bits());
    // Zero, the least subnormal, infinity and two NaNs, with either sign.
    std::vector<std::uint64_t> specials{0, 1, infinity, infinity + 1, sign - 1};
    for (std::size_t at = 0; at < 5; ++at) specials.push_back(specials[at] | sign);
    for (const std::size_t others : {0, 4000}) {
      Bytes old = pattern(4000 * type.bytes, 1);
      Bytes now = moved(old, type.bytes, others, 1);
      for (std::size_t pair = 0; pair < 100; ++pair) {
        std::memcpy(&old[37 * pair * type.bytes], &specials[pair / 10], type.bytes);
        std::memcpy(&now[37 * pair * type.bytes], &specials[pair % 10], type.bytes);
      }
      EXPECT_LT(round_trip(type, old, now).size(), old.size()) << to_string(dtype);
    }
  }
}

TEST_F(Codec, AnOptimizersStepShrinksAsItsEntropyAllows) {
  Weights weights(8 * block_elements);
  const auto ratio = [](const auto& values, const Code& code) {
    return static_cast<double>(std::span(values).size_bytes()) / static_cast<double>(code.size());
  };
  const Weights before = weights;
  weights.step(3e-6F);
  const ElementType bf16 = detail::element_type(DType::bf16);
  EXPECT_GT(ratio(before.bf16(), round_trip(bf16, before.bf16(), weights.bf16())), 150);
  EXPECT_GT(ratio(before.fp32(), round_trip({4, 8}, before.fp32(), weights.fp32())), 2.7);
  weights.step(1e-4F);
  EXPECT_GT(ratio(before.bf16(), round_trip(bf16, before.bf16(), weights.bf16())), 15);
}

TEST_F(Codec, AChunkTakesTheCodingThatSuitsIt) {
  Weights weights(300'001);
  const auto old = weights.bf16();
  weights.step(1e-5F);
  EXPECT_EQ(send(DType::bf16, weights.bf16(), old).coding, Coding::steps);
  const detail::ChunkHeader alone = send(DType::bf16, old);
  EXPECT_EQ(alone.coding, Coding::planes);
  EXPECT_LT(alone.bytes, 2 * old.size() / 1.45);
  EXPECT_EQ(send(DType::bf16, old, {old.rbegin(), old.rend()}).coding, Coding::planes);
  EXPECT_LT(send(DType::f32, weights.fp32()).bytes, 4 * old.size() / 1.17);
  EXPECT_LT(send(DType::f64, std::vector(200'000, 2.5), std::vector(200'000, 0.1)).bytes, 1000);

  Bytes rows(4 * mebibyte);
  for (std::size_t at = 0; at < rows.size(); at += 4096)
    std::ranges::copy(pattern(256, at), &rows[at]);
  detail::Chunk matrix{hold(rows), {}, {4, 8}};
  EXPECT_LT(detail::encode_chunk(pools, matrix, hold(rows)).bytes, rows.size() / 10);

  const Bytes noise = pattern(100'001, 1);
  for (const DType dtype : {DType::u8, DType::bf16, DType::f64}) {
    EXPECT_EQ(send(dtype, noise).bytes, noise.size());
    EXPECT_EQ(send(dtype, noise, pattern(noise.size(), 2)).bytes, noise.size());
  }
}

TEST_F(Codec, PlanesRebuildEveryDType) {
  for (int index = 0; index < detail::dtype_count; ++index) {
    const ElementType type = detail::element_type(static_cast<DType>(index));
    const std::size_t count =
        index % 7 == 0 ? 128 * kibibyte + index / 7 - 1 : 1024 + random() % 99;
    Bytes values = pattern(count * type.bytes, index);
    for (std::size_t at = type.bytes - 1; at < values.size(); at += type.bytes) values[at] &= 0x83;
    EXPECT_EQ(send(static_cast<DType>(index), values).coding, Coding::planes) << index;
  }
}

TEST_F(Codec, StepsFromAWrongBaseAreRejected) {
  const Bytes old = pattern(100'000, 1);
  const detail::Bytes base = hold(old);
  const detail::Chunk chunk{
      hold(moved(old, 2, 500, 2)), {}, {2, 8}, {{std::shared_ptr<void>(), base.data()}}};
  const detail::Bytes out = hold(old);
  const detail::ChunkHeader header = detail::encode_chunk(pools, chunk, out);
  EXPECT_TRUE(detail::decode_chunk(pools, chunk, header, out.first(header.bytes)));
  base[70'001] ^= std::byte{0x40};
  EXPECT_FALSE(detail::decode_chunk(pools, chunk, header, out.first(header.bytes)));
}

}  // namespace
}  // namespace repliq::test
