// An input is a manifest.

#include "model/manifest.hpp"

#include <bit>

#include "fuzz/fuzz.hpp"

namespace repliq::fuzz {

using namespace detail;

namespace {

/// What the rest of the store takes for granted.
void check(const Version& version, const Version& base) {
  require(version.number() > base.number(), "versions go forward");
  for (const Revision* array : version.arrays.sorted()) {
    require(static_cast<int>(array->dtype) < dtype_count, "a dtype exists");
    try {
      require(array->bytes == byte_size(array->dtype, array->shape), "a shape fits its bytes");
    } catch (const Error&) {
      require(false, "a shape has a size");
    }
    for (const Part& part : array->pack->parts)
      require(fits_in(part.box, array->shape), "a part lies inside its array");
    for_each_stored(*array, [](const Revision& values) {
      const Pack& pack = *values.pack;
      require(values.offset <= pack.bytes && values.bytes <= pack.bytes - values.offset,
              "an array lies inside its pack");
      require(pack.bytes <= pack.footprint, "a pack fits its block");
    });
  }
}

void check(const Update& update) {
  std::size_t left = update.packs.size();
  for (const std::size_t packs : update.extent_sizes) {
    require(packs > 0 && packs <= left, "an extent is made of packs");
    left -= packs;
  }
  require(left == 0, "every pack is in an extent");
  for (const auto& pack : update.packs)
    require(pack->type.is_valid() && pack->bytes % pack->type.bytes == 0,
            "a pack is made of elements");
  for (const auto& [pack, base] : update.bases)
    require(!base || pack->bytes == base->bytes, "a pack is as long as its base");
}

}  // namespace

void run(std::string_view input) {
  PackDirectory directory;
  const auto pack = std::make_shared<Pack>(pools(), 1, 0);
  pack->bytes = pack->footprint = 8;
  pack->replicated = true;
  directory.add(pack);
  const std::shared_ptr<Version> base = Version().successor(1);
  base->arrays.set(pack->add_revision("a", std::array<std::int64_t, 1>{2}, DType::f32, 0, 8), pack);

  const Update update = read_manifest(Message(input), *base, {1, 2}, pools(), directory);
  check(*update.version, *base);
  check(update);
}

}  // namespace repliq::fuzz
