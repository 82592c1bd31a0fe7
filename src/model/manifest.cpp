#include "model/manifest.hpp"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include <manifest_generated.h>

#include "core/schema.hpp"
#include "model/commit_digests.hpp"

namespace repliq::detail {
namespace {

using schema::ArrayRecord;
using schema::MoveRecord;
using schema::PackRecord;

bool can_join(const Pack& pack, const Pack& next) {
  const auto filled_alike = [](const auto& a, const auto& b) {
    return a.filled.load() == b.filled.load();
  };
  const Pack::Replica& first = pack.replicas[pack.home];
  const Pack::Replica& second = next.replicas[next.home];
  const bool are_unallocated = first.data() == nullptr && second.data() == nullptr;
  return pack.bytes > 0 && next.bytes > 0 && !pack.on_host && !next.on_host &&
         pack.home == next.home && pack.is_small() == next.is_small() &&
         (are_unallocated || first.block.adjoins(second.block)) &&
         std::equal(pack.replicas.begin(), pack.replicas.end(), next.replicas.begin(),
                    filled_alike);
}

}  // namespace

Update list_changes(VersionRef version, std::uint64_t base, PackDirectory& directory,
                    std::optional<int> server) {
  Update update{.version = std::move(version), .base = base, .server = server};
  update.revisions = update.version->arrays.set_after(base);
  update.arrays = update.revisions.size();
  std::unordered_set<Pack*> listed;
  for (const Pack* last_seen = nullptr;
       const Revision* revision : stored_values(update.revisions)) {
    if (revision->pack->replicated && base > 0 && !server) continue;
    update.bytes += revision->bytes;
    if (std::exchange(last_seen, revision->pack) == revision->pack) continue;
    if (listed.insert(revision->pack).second)
      directory.add(update.packs.emplace_back(revision->pack->shared_from_this()));
  }
  sort_as_allocated(update.packs);
  return update;
}

Update list_changes_from(const Version* base, VersionRef version, PackDirectory& directory,
                         std::optional<int> server) {
  Update update = list_changes(std::move(version), base ? base->number() : 0, directory, server);
  if (base == nullptr) return update;
  const Catalog& arrays = update.version->arrays;
  for (const Revision* dropped : arrays.dropped_from(base->arrays)) {
    if (arrays.find(dropped->name) == nullptr) update.erased.push_back(dropped->name);
  }
  return update;
}

std::vector<std::size_t> group_into_extents(const Packs& packs, std::size_t longest) {
  std::vector<std::size_t> sizes;
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < packs.size(); ++i) {
    bytes += packs[i]->footprint;
    if (i == 0 || bytes > longest || !can_join(*packs[i - 1], *packs[i])) {
      sizes.push_back(0);
      bytes = packs[i]->footprint;
    }
    ++sizes.back();
  }
  return sizes;
}

Message write_manifest(const Update& update) {
  std::vector<PackRecord> packs;
  std::vector<MoveRecord> moves;
  std::vector<schema::DigestRecord> digests;
  const auto add_pack = [&](const Pack& pack, bool continues_extent) {
    const auto based = update.bases.find(&pack);
    const std::uint64_t base = based != update.bases.end() ? based->second->id : 0;
    for (const auto& [offset, id] : pack.moved_values)
      moves.emplace_back(packs.size(), offset, id.first, id.second);
    if (update.server) list_digests(pack, digests);
    const int device = update.server ? 0 : pack.home;
    packs.emplace_back(pack.id, pack.bytes, pack.footprint, base,
                       update.server.value_or(pack.owner), pack.on_host ? Pack::host_home : device,
                       pack.type.bytes, pack.type.exponent_bits, continues_extent);
  };
  for (std::size_t extent = 0; packs.size() < update.packs.size(); ++extent) {
    const std::size_t size = update.extent_sizes.empty() ? 1 : update.extent_sizes[extent];
    for (std::size_t i = 0; i < size; ++i) add_pack(*update.packs[packs.size()], i > 0);
  }

  const Version& version = *update.version;
  const Metadata none;
  const bool is_whole = update.base == 0;
  const bool has_metadata = is_whole || version.metadata_version > update.base;
  const Metadata& metadata = has_metadata ? *version.metadata : none;
  const auto for_each_text = [&](const auto& visit) {
    for (const auto& [key, value] : metadata) {
      visit(key);
      visit(value);
    }
    std::ranges::for_each(update.erased, visit);
    for (const Revision* array : update.revisions) visit(array->name);
  };
  const std::size_t arrays = update.revisions.size();
  const std::size_t texts = 2 * metadata.size() + update.erased.size() + arrays;
  std::size_t text_bytes = 0;
  std::size_t extents = 0;
  for_each_text([&](std::string_view piece) { text_bytes += piece.size(); });
  std::vector<schema::PartRecord> parts;
  for (std::size_t position = 0; const Revision* array : update.revisions) {
    extents += array->shape.size() * (1 + 2 * array->pack->parts.size());
    for (const Part& part : array->pack->parts)
      parts.emplace_back(position, part.values->pack->id, part.values->offset);
    ++position;
  }
  const std::size_t size = text_bytes + 4 * texts + 8 * extents + sizeof(ArrayRecord) * arrays +
                           std::span(packs).size_bytes() + std::span(moves).size_bytes() +
                           std::span(digests).size_bytes() + std::span(parts).size_bytes() + 512;
  if (size >= FLATBUFFERS_MAX_BUFFER_SIZE)
    reject("the names, shapes and metadata of version {} take over 2 GiB", version.number());

  // The long lists are written in place, as their copies would double the cost of small arrays.
  MessageBuilder builder(size);
  std::uint8_t* text = nullptr;
  std::uint32_t* length = nullptr;
  std::int64_t* extent = nullptr;
  const auto all_text = builder.CreateUninitializedVector(text_bytes, &text);
  const auto lengths = builder.CreateUninitializedVector(texts, &length);
  const auto shapes = builder.CreateUninitializedVector(extents, &extent);
  for_each_text([&](std::string_view piece) {
    text += piece.copy(reinterpret_cast<char*>(text), *length++ = piece.size());
  });
  const auto records = builder.CreateVectorOfStructs<ArrayRecord>(arrays, [&](std::size_t index,
                                                                              ArrayRecord* record) {
    const Revision& array = *update.revisions[index];
    for (const std::int64_t count : array.shape) *extent++ = count;
    for (const Part& part : array.pack->parts)
      extent = std::ranges::copy(part.box.shape, std::ranges::copy(part.box.start, extent).out).out;
    *record = {array.pack->id, array.offset, static_cast<std::uint32_t>(array.shape.size()),
               static_cast<std::uint32_t>(array.dtype)};
  });
  return builder.finish(schema::CreateManifest(
      builder, version.number(), has_metadata, version.bytes_written,
      builder.CreateVectorOfStructs(packs), builder.CreateVectorOfStructs(moves), records, shapes,
      metadata.size(), update.erased.size(), all_text, lengths, update.coded, is_whole,
      update.server ? builder.CreateVectorOfStructs(digests) : 0,
      builder.CreateVectorOfStructs(parts), version.id, version.writer_version));
}

}  // namespace repliq::detail
