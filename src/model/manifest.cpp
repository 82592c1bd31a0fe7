#include "model/manifest.hpp"

#include <algorithm>
#include <bit>
#include <unordered_set>
#include <utility>

namespace repliq::detail {
namespace {

struct PackRecord {
  std::uint64_t id;
  std::uint64_t home;
  std::size_t bytes;
  std::size_t footprint;
};

/// Followed by the shape and the name.
struct ArrayRecord {
  std::uint64_t pack;
  std::size_t offset;
  std::size_t bytes;
  std::size_t name_bytes;
  std::uint32_t dimensions;
  std::uint32_t dtype;
};

void require_sound(bool holds, std::string_view fault) {
  if (!holds) fail(ErrorCode::transport, "a manifest is damaged: {}", fault);
}

bool can_join(const Pack& pack, const Pack& next) {
  const auto filled_alike = [](const auto& a, const auto& b) {
    return a.filled.load() == b.filled.load();
  };
  return pack.home == next.home && pack.is_small() == next.is_small() &&
         pack.replicas[pack.home].block.adjoins(next.replicas[next.home].block) &&
         std::equal(pack.replicas.begin(), pack.replicas.end(), next.replicas.begin(),
                    filled_alike);
}

struct PatchRecord {
  PackRecord pack;
  std::uint64_t base;
  std::size_t width;
};

/// A value that lies at `offset` of a pack, and was first written elsewhere.
struct MoveRecord {
  std::size_t pack_position;
  std::size_t offset;
  std::uint64_t first_pack;
  std::size_t first_offset;
};

std::vector<MoveRecord> moves_into(const Packs& packs) {
  std::vector<MoveRecord> moves;
  for (std::size_t position = 0; position < packs.size(); ++position) {
    for (const auto& [offset, id] : packs[position]->moved_values)
      moves.push_back({position, offset, id.first, id.second});
  }
  return moves;
}

PackRecord record_of(const Pack& pack) {
  return {pack.id, static_cast<std::uint64_t>(pack.home), pack.bytes, pack.footprint};
}

std::shared_ptr<Pack> make_pack(const PackRecord& record, const std::shared_ptr<Pools>& pools) {
  require_sound(record.bytes <= record.footprint, "a pack is larger than its block");
  auto pack = std::make_shared<Pack>(pools, record.id, static_cast<int>(record.home));
  pack->bytes = record.bytes;
  pack->footprint = record.footprint;
  return pack;
}

/// All but the arrays that were set.
void write_opening(MessageWriter& writer, const Version& version, std::uint64_t base,
                   const std::vector<std::string_view>& erased) {
  writer.put(version.number()).put(version.metadata_version).put(version.bytes_written);
  if (version.metadata_version > base) {
    writer.put(version.metadata->size());
    for (const auto& [key, value] : *version.metadata) writer.put_text(key).put_text(value);
  }
  writer.put(erased.size());
  for (const std::string_view name : erased) writer.put_text(name);
}

std::shared_ptr<Version> read_opening(MessageReader& reader, const Version& base) {
  std::shared_ptr<Version> next = base.successor(reader.get<std::uint64_t>());
  require_sound(next->number() > base.number(), "its version does not follow this rank's");
  next->metadata_version = reader.get<std::uint64_t>();
  next->bytes_written = reader.get<std::uint64_t>();
  if (next->metadata_version > base.number()) {
    auto metadata = std::make_shared<Metadata>();
    for (auto count = reader.get<std::size_t>(); count > 0; --count) {
      const std::string_view key = reader.get_text();
      metadata->emplace(key, reader.get_text());
    }
    next->metadata = std::move(metadata);
  }
  for (auto count = reader.get<std::size_t>(); count > 0; --count)
    next->arrays.erase(reader.get_text());
  return next;
}

void write_array_records(MessageWriter& writer, const std::vector<const Revision*>& revisions) {
  std::size_t bytes = 0;
  for (const Revision* revision : revisions) {
    bytes += sizeof(ArrayRecord) + revision->shape.size_bytes() + revision->name.size();
  }
  writer.reserve(bytes);
  for (const Revision* revision : revisions) {
    writer.put(ArrayRecord{revision->pack->id, revision->offset, revision->bytes,
                           revision->name.size(),
                           static_cast<std::uint32_t>(revision->shape.size()),
                           static_cast<std::uint32_t>(revision->dtype)});
    writer.put_bytes(revision->shape.data(), revision->shape.size_bytes());
    writer.put_bytes(revision->name.data(), revision->name.size());
  }
}

/// Calls `visit` with each array's pack id, and a revision that has no pack and lasts for the call.
template <class Visit>
void read_array_records(MessageReader& reader, Visit visit) {
  for (std::vector<std::int64_t> shape; !reader.done();) {
    const auto record = reader.get<ArrayRecord>();
    reader.get_into(shape, record.dimensions);
    require_sound(record.dtype < dtype_count, "an array has an unknown dtype");
    require_sound(record.bytes == byte_size(static_cast<DType>(record.dtype), Shape(shape)),
                  "an array's size does not fit its shape");
    visit(record.pack,
          Revision{reader.get_bytes(record.name_bytes), shape, static_cast<DType>(record.dtype),
                   record.offset, record.bytes, nullptr});
  }
}

void require_inside(const Pack& pack, const Revision& array) {
  require_sound(array.offset <= pack.bytes && array.bytes <= pack.bytes - array.offset,
                "an array lies outside its pack");
}

/// For a pack that is in use already, under another name or in another version.
void set_alias(Version& version, Pack& pack, const Revision& revision) {
  require_inside(pack, revision);
  const auto [alias, keeper] = pack.alias(revision);
  version.arrays.set(alias, keeper);
}

}  // namespace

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

std::pair<PushPlan, Message> write_manifest(const Changes& changes, std::size_t longest_extent,
                                            PackDirectory& directory) {
  const std::vector<const Revision*> revisions = changes.version->arrays.set_after(changes.base);
  PushPlan plan{changes.version, {}, {}, revisions.size()};
  std::unordered_set<Pack*> unsent;
  const Pack* last_seen = nullptr;
  for (const Revision* revision : revisions) {
    if (revision->pack->replicated) continue;
    plan.bytes += revision->bytes;
    if (std::exchange(last_seen, revision->pack) == revision->pack) continue;
    if (!unsent.insert(revision->pack).second) continue;
    std::shared_ptr<Pack> pack = revision->pack->shared_from_this();
    directory.add(pack);
    if (std::shared_ptr<Pack> base = changes.patch ? changes.patch(*revision) : nullptr) {
      plan.patches.push_back({std::move(pack), std::move(base), element_bytes(revision->dtype)});
    } else {
      plan.packs.push_back(std::move(pack));
    }
  }
  sort_as_allocated(plan.packs);
  plan.extent_sizes = group_into_extents(plan.packs, longest_extent);

  MessageWriter writer;
  write_opening(writer, *changes.version, changes.base, changes.erased);
  writer.put_list(plan.extent_sizes).put(plan.packs.size());
  for (const auto& pack : plan.packs) writer.put(record_of(*pack));
  writer.put_list(moves_into(plan.packs)).put(plan.patches.size());
  for (const auto& [pack, base, width] : plan.patches)
    writer.put(PatchRecord{record_of(*pack), base->id, width});
  write_array_records(writer, revisions);
  return {std::move(plan), writer.take()};
}

PushPlan read_manifest(std::string_view manifest, const Version& base,
                       const std::shared_ptr<Pools>& pools, PackDirectory& directory) {
  MessageReader reader(manifest);
  const std::shared_ptr<Version> next = read_opening(reader, base);
  PushPlan plan{next, {}, reader.get_list<std::size_t>()};
  for (const PackRecord& record : reader.get_list<PackRecord>()) {
    directory.add(plan.packs.emplace_back(make_pack(record, pools)));
  }
  std::size_t left = plan.packs.size();
  const auto takes_packs = [&](std::size_t size) {
    return size > 0 && size <= std::exchange(left, left - size);
  };
  require_sound(std::ranges::all_of(plan.extent_sizes, takes_packs) && left == 0,
                "its extents are not made of its packs");
  for (const MoveRecord& move : reader.get_list<MoveRecord>()) {
    require_sound(move.pack_position < plan.packs.size(), "a value has moved to no pack");
    plan.packs[move.pack_position]->moved_values[move.offset] = {move.first_pack,
                                                                 move.first_offset};
  }
  for (const auto& [record, base_id, width] : reader.get_list<PatchRecord>()) {
    const PushPlan::Patch& patch = plan.patches.emplace_back(
        PushPlan::Patch{make_pack(record, pools), directory.at(base_id), width});
    require_sound(record.bytes == patch.base->bytes && std::has_single_bit(width) && width <= 8 &&
                      record.bytes % width == 0,
                  "a patch does not fit its base");
    directory.add(patch.pack);
  }

  std::shared_ptr<Pack> pack;
  read_array_records(reader, [&](std::uint64_t id, const Revision& array) {
    ++plan.arrays;
    if (!pack || pack->id != id) pack = directory.at(id);
    if (pack->replicated) return set_alias(*next, *pack, array);
    require_inside(*pack, array);
    next->arrays.set(
        pack->add_revision(array.name, array.shape, array.dtype, array.offset, array.bytes), pack);
    plan.bytes += array.bytes;
  });
  return plan;
}

Message write_description(const Version& version, const Version& base) {
  std::vector<std::string_view> erased;
  for (const Revision* revision : version.arrays.dropped_from(base.arrays)) {
    if (version.arrays.find(revision->name) == nullptr) erased.push_back(revision->name);
  }
  MessageWriter writer;
  write_opening(writer, version, base.number(), erased);
  write_array_records(writer, version.arrays.set_after(base.number()));
  return writer.take();
}

VersionRef read_description(std::string_view description, const Version& base, std::uint64_t store,
                            const std::shared_ptr<Pools>& pools, PackDirectory& directory) {
  MessageReader reader(description);
  const std::shared_ptr<Version> next = read_opening(reader, base);
  read_array_records(reader, [&](std::uint64_t id, const Revision& array) {
    if (const std::shared_ptr<Pack> known = directory.find(id))
      return set_alias(*next, *known, array);
    const auto pack =
        make_pack({id, 0, array.bytes, round_up(array.bytes, block_alignment)}, pools);
    const Revision& revision =
        pack->add_revision(array.name, array.shape, array.dtype, 0, array.bytes);
    pack->dedicate(store, revision);
    if (array.bytes == 0) pack->replicas[0].finish_writing(nullptr);
    directory.add(pack);
    next->arrays.set(revision, pack);
  });
  return next;
}

}  // namespace repliq::detail
