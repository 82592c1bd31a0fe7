#include <set>

#include <hwy/targets.h>

#include "core/digest.hpp"
#include "device/cuda/kernel_bodies.hpp"
#include "device/host/kernels.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::digest_bytes;

std::uint64_t digest_by_definition(Bytes bytes) {
  bytes.resize((bytes.size() + 7) / 8 * 8);
  std::uint64_t sum = 0;
  for (std::size_t position = 0; position < bytes.size() / 8; ++position) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[8 * position], 8);
    sum += detail::digest_term(word, position);
  }
  return sum;
}

void for_each_instruction_set(const std::function<void()>& check) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Digest, VectorCodeFollowsTheDefinition) {
  for_each_instruction_set([] {
    for (const std::size_t size : {0, 1, 7, 8, 9, 255, 256, 257, 1000, 100'003}) {
      const Bytes bytes = pattern(size, size);
      EXPECT_EQ(digest_bytes(std::as_bytes(std::span(bytes))), digest_by_definition(bytes)) << size;
    }
  });
}

TEST(Digest, GpuThreadsFollowTheDefinition) {
  for (const std::size_t size : {1, 8, 9, 15, 16, 17, 4096, 100'003}) {
    const Bytes bytes = pattern(size, size);
    const detail::DigestPiece piece{reinterpret_cast<const std::byte*>(bytes.data()), size, 0};
    std::uint64_t sum = 0;
    for (unsigned thread = 0; thread < detail::threads_per_block; ++thread) {
      sum += detail::digest_thread(piece, thread);
    }
    EXPECT_EQ(sum, digest_by_definition(bytes)) << size;
  }
}

TEST(Digest, TellsApartEveryChoiceOfSigns) {
  std::set<std::uint64_t> digests;
  std::array<float, 16> values{};
  for (unsigned signs = 0; signs < 1U << values.size(); ++signs) {
    for (std::size_t at = 0; at < values.size(); ++at) values[at] = (signs >> at & 1) != 0 ? -1 : 1;
    digests.insert(digest_bytes(std::as_bytes(std::span(values))));
  }
  EXPECT_EQ(digests.size(), 1U << values.size());
}

TEST(Digest, TellsApartEverySingleBitInZeros) {
  Bytes bytes(1024);
  std::set<std::uint64_t> digests{digest_by_definition(bytes)};
  for (std::size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    bytes[bit / 8] = 1 << (bit % 8);
    digests.insert(digest_bytes(std::as_bytes(std::span(bytes))));
    bytes[bit / 8] = 0;
  }
  EXPECT_EQ(digests.size(), 8 * bytes.size() + 1);
}

TEST(CopyBytes, WritesExactlyItsRangeAtAnyAlignment) {
  const Bytes source = pattern(mebibyte, 1);
  for_each_instruction_set([&] {
    for (const std::size_t offset : {0, 1, 255, 256}) {
      const std::size_t size = 300'001 + offset;
      Bytes target(mebibyte);
      Bytes expected(mebibyte);
      std::memcpy(&expected[offset], &source[3], size);
      detail::copy_bytes(reinterpret_cast<std::byte*>(&target[offset]),
                         std::as_bytes(std::span(source)).subspan(3, size));
      EXPECT_TRUE(target == expected) << offset;
    }
  });
}

}  // namespace
}  // namespace repliq::test
