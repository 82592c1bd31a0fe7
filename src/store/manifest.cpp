#include "store/manifest.hpp"

#include <algorithm>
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

bool can_join(const Pack& pack, const Pack& next) {
  const auto filled_alike = [](const auto& a, const auto& b) { return a.filled == b.filled; };
  return pack.home == next.home &&
         pack.replicas[pack.home].block.adjoins(next.replicas[next.home].block) &&
         std::equal(pack.replicas.begin(), pack.replicas.end(), next.replicas.begin(),
                    filled_alike);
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

void write_metadata(MessageWriter& writer, const Metadata& metadata) {
  writer.put(metadata.size());
  for (const auto& [key, value] : metadata) writer.put_text(key).put_text(value);
}

std::shared_ptr<Metadata> read_metadata(MessageReader& reader) {
  auto metadata = std::make_shared<Metadata>();
  for (auto count = reader.get<std::size_t>(); count > 0; --count) {
    const std::string_view key = reader.get_text();
    metadata->emplace(key, reader.get_text());
  }
  return metadata;
}

}  // namespace

void PackDirectory::add(const std::shared_ptr<Pack>& pack) {
  if (packs_.size() >= next_sweep_) {
    std::erase_if(packs_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * packs_.size() + 64;
  }
  packs_[pack->id] = pack;
}

std::shared_ptr<Pack> PackDirectory::at(std::uint64_t id) const {
  const auto entry = packs_.find(id);
  std::shared_ptr<Pack> pack = entry == packs_.end() ? nullptr : entry->second.lock();
  if (!pack) fail(ErrorCode::transport, "a manifest refers to bytes that this rank does not have");
  return pack;
}

std::pair<Shipment, Message> write_manifest(const Changes& changes, std::size_t longest_extent,
                                            PackDirectory& directory) {
  const Version& version = *changes.version;
  const std::vector<const Revision*> revisions = version.arrays.set_after(changes.base);
  Shipment shipment{changes.version, {}, {}, revisions.size()};
  std::unordered_set<Pack*> unsent;
  const Pack* last_seen = nullptr;
  std::size_t record_bytes = 0;
  for (const Revision* revision : revisions) {
    record_bytes += sizeof(ArrayRecord) + revision->shape.size_bytes() + revision->name.size();
    if (revision->pack->replicated) continue;
    shipment.bytes += revision->bytes;
    if (std::exchange(last_seen, revision->pack) == revision->pack) continue;
    if (unsent.insert(revision->pack).second) {
      directory.add(shipment.packs.emplace_back(revision->pack->shared_from_this()));
    }
  }
  std::sort(shipment.packs.begin(), shipment.packs.end(),
            [](const auto& a, const auto& b) { return a->id < b->id; });
  shipment.extent_sizes = group_into_extents(shipment.packs, longest_extent);

  MessageWriter writer;
  writer.put(version.number()).put(version.metadata_version);
  if (version.metadata_version > changes.base) write_metadata(writer, *version.metadata);
  writer.put(changes.erased.size());
  for (const std::string_view name : changes.erased) writer.put_text(name);
  writer.put_list(shipment.extent_sizes).put(shipment.packs.size());
  for (const auto& pack : shipment.packs) {
    writer.put(
        PackRecord{pack->id, static_cast<std::uint64_t>(pack->home), pack->bytes, pack->footprint});
  }
  writer.reserve(record_bytes);
  for (const Revision* revision : revisions) {
    writer.put(ArrayRecord{revision->pack->id, revision->offset, revision->bytes,
                           revision->name.size(),
                           static_cast<std::uint32_t>(revision->shape.size()),
                           static_cast<std::uint32_t>(revision->dtype)});
    writer.put_bytes(revision->shape.data(), revision->shape.size_bytes());
    writer.put_bytes(revision->name.data(), revision->name.size());
  }
  return {std::move(shipment), writer.take()};
}

Shipment read_manifest(std::string_view manifest, const Version& base,
                       const std::shared_ptr<Pools>& pools, PackDirectory& directory) {
  MessageReader reader(manifest);
  const std::shared_ptr<Version> next = base.successor(reader.get<std::uint64_t>());
  next->metadata_version = reader.get<std::uint64_t>();
  if (next->metadata_version > base.number()) next->metadata = read_metadata(reader);
  for (auto count = reader.get<std::size_t>(); count > 0; --count) {
    next->arrays.erase(reader.get_text());
  }

  Shipment shipment{next, {}, reader.get_list<std::size_t>()};
  for (const PackRecord& record : reader.get_list<PackRecord>()) {
    auto pack = std::make_shared<Pack>(pools, record.id, static_cast<int>(record.home));
    pack->bytes = record.bytes;
    pack->footprint = record.footprint;
    directory.add(shipment.packs.emplace_back(std::move(pack)));
  }

  std::vector<std::int64_t> shape;
  std::shared_ptr<Pack> pack;
  for (; !reader.done(); ++shipment.arrays) {
    const auto record = reader.get<ArrayRecord>();
    reader.get_into(shape, record.dimensions);
    const std::string_view name = reader.get_bytes(record.name_bytes);
    const auto dtype = static_cast<DType>(record.dtype);
    if (!pack || pack->id != record.pack) pack = directory.at(record.pack);
    if (pack->replicated) {
      const auto [alias, keeper] =
          pack->alias({name, shape, dtype, record.offset, record.bytes, nullptr});
      next->arrays.set(alias, keeper);
    } else {
      next->arrays.set(pack->add_revision(name, shape, dtype, record.offset, record.bytes), pack);
      shipment.bytes += record.bytes;
    }
  }
  return shipment;
}

}  // namespace repliq::detail
