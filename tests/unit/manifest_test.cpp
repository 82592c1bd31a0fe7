#include "model/manifest.hpp"

#include "device/host/host_backend.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

/// A manifest, word by word: one new pack with an array, and a patch to a pack that the reader has.
struct Words {
  std::uint64_t version = 2, metadata_version = 0, bytes_written = 0, erased = 0;
  std::uint64_t extents = 1, packs_in_extent = 1;
  std::uint64_t packs = 1, pack = 2, home = 0, pack_bytes = 16, footprint = 256;
  std::uint64_t moves = 1, moved_into = 0, moved_to = 8, first_pack = 1, first_offset = 0;
  std::uint64_t patches = 1, patch = 3, patch_home = 0, patch_bytes = 8, patch_footprint = 256;
  std::uint64_t patch_base = 1, patch_width = 4;
  std::uint64_t array_pack = 2, offset = 8, array_bytes = 8, name_bytes = 8;
  std::uint64_t dimensions_and_dtype = 1 | std::uint64_t{static_cast<int>(DType::f32)} << 32;
  std::uint64_t extent = 2, name = 0x6161616161616161;
};

detail::PushPlan read(const Words& words) {
  using namespace detail;
  const auto pools =
      std::make_shared<Pools>(make_host_backend(1), nullptr, Settings{}, Log(0, LogLevel::off));
  const auto old = std::make_shared<Pack>(pools, 1, 0);
  old->bytes = 8;
  PackDirectory directory;
  directory.add(old);
  return read_manifest(MessageWriter().put(words).take(), *Version().successor(1), pools,
                       directory);
}

TEST(Manifest, IsReadWhenSound) {
  const detail::PushPlan plan = read({});
  EXPECT_EQ(plan.version->at("aaaaaaaa").offset, 8);
  EXPECT_EQ(plan.patches.size(), 1);
}

// The kinds of damage that the fuzzer got past the decoder.
TEST(Manifest, IsRefusedWhenDamaged) {
  const std::vector<std::pair<Words, const char*>> cases{
      {{.version = 1}, "does not follow"},
      {{.packs_in_extent = 0}, "extents"},
      {{.packs_in_extent = 2}, "extents"},
      {{.pack_bytes = 257}, "larger than its block"},
      {{.moved_into = 1}, "moved to no pack"},
      {{.patch_bytes = 12}, "does not fit its base"},
      {{.patch_width = 0}, "does not fit its base"},
      {{.patch_width = 3}, "does not fit its base"},
      {{.offset = 9}, "outside its pack"},
      {{.offset = ~std::uint64_t{0}}, "outside its pack"},
      {{.array_bytes = 4}, "does not fit its shape"},
      {{.dimensions_and_dtype = 1 | std::uint64_t{detail::dtype_count} << 32}, "unknown dtype"},
      {{.extent = ~std::uint64_t{0}}, "negative extent"},
      {{.name_bytes = 9}, "cut short"},
      {{.array_pack = 4}, "does not have"}};
  for (const auto& each : cases)
    EXPECT_THAT(message_of([&] { read(each.first); }), HasSubstr(each.second));
}

}  // namespace
}  // namespace repliq::test
