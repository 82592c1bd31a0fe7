#include "model/manifest.hpp"

#include <manifest_generated.h>

#include "core/schema.hpp"
#include "device/host/host_backend.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

/// A manifest with one new pack that has an array, and one whose base the reader has.
struct Fields {
  std::uint64_t version = 2, pack_bytes = 16, moved_into = 0, based_bytes = 8;
  std::int32_t owner = 1;
  std::uint8_t element_bytes = 4, exponent_bits = 8;
  std::uint64_t array_pack = 2, offset = 8;
  std::uint32_t dimensions = 1, dtype = static_cast<std::uint32_t>(DType::f32);
  std::int64_t extent = 2;
  std::vector<std::uint32_t> lengths{1};
  std::size_t cut_to = 1000;
};

detail::Update read(const Fields& fields) {
  using namespace detail;
  schema::ManifestT manifest;
  manifest.version = fields.version;
  manifest.packs = {{2, fields.pack_bytes, 256, 0, fields.owner, 0, fields.element_bytes,
                     fields.exponent_bits, false},
                    {3, fields.based_bytes, 256, 1, 0, 0, 4, 8, false}};
  manifest.moves = {{fields.moved_into, 8, 1, 0}};
  manifest.arrays = {{fields.array_pack, fields.offset, fields.dimensions, fields.dtype}};
  manifest.shapes = {fields.extent};
  manifest.text = {'a'};
  manifest.lengths = fields.lengths;

  const auto pools =
      std::make_shared<Pools>(make_host_backend(1), nullptr, Settings{}, Log(0, LogLevel::off));
  const auto old = std::make_shared<Pack>(pools, 1, 0);
  old->bytes = 8;
  PackDirectory directory;
  directory.add(old);
  return read_manifest(encode(manifest).substr(0, fields.cut_to), *Version().successor(1), {1, 2},
                       pools, directory);
}

TEST(Manifest, IsReadWhenSound) {
  const detail::Update update = read({});
  EXPECT_EQ(update.version->at("a").offset, 8);
  EXPECT_EQ(id_of(update.version->at("a")), detail::ValueId(1, 0));
  EXPECT_EQ(update.bases.size(), 1);
}

TEST(Manifest, IsRefusedWhenDamaged) {
  const std::vector<std::pair<Fields, const char*>> cases{
      {{.version = 1}, "does not follow"},
      {{.pack_bytes = 260}, "larger than its block"},
      {{.moved_into = 2}, "moved to no pack"},
      {{.based_bytes = 12}, "does not fit its base"},
      {{.owner = 2}, "no rank"},
      {{.element_bytes = 0}, "whole elements"},
      {{.element_bytes = 1}, "whole elements"},
      {{.exponent_bits = 12}, "whole elements"},
      {{.element_bytes = 3}, "whole elements"},
      {{.array_pack = 4}, "does not have"},
      {{.offset = 9}, "outside its pack"},
      {{.offset = ~std::uint64_t{0}}, "outside its pack"},
      {{.dimensions = 2}, "cut short"},
      {{.dtype = detail::dtype_count}, "unknown dtype"},
      {{.extent = -1}, "negative extent"},
      {{.lengths = {2}}, "cut short"},
      {{.lengths = {}}, "a name is missing"},
      {{.cut_to = 100}, "schema"}};
  for (const auto& each : cases)
    EXPECT_THAT(message_of([&] { read(each.first); }), HasSubstr(each.second));
}

}  // namespace
}  // namespace repliq::test
