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

void require_sound(bool holds, std::string_view fault) {
  if (!holds) fail(ErrorCode::transport, "a manifest is damaged: {}", fault);
}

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

/// Builds a version from a manifest whose lists lie inside it, and checks what they say.
class ManifestReader {
 public:
  ManifestReader(const schema::Manifest& manifest, const Version& base, std::uint64_t number,
                 PackDirectory& directory)
      : manifest_(manifest), base_(base), directory_(directory), next_(base.successor(number)) {
    require_sound(next_->number() > base.number(), "its version does not follow this rank's");
    next_->bytes_written = manifest.bytes_written();
    if (manifest.has_metadata()) {
      next_->metadata_version = number;
      auto metadata = std::make_shared<Metadata>();
      for (auto count = manifest.metadata_entries(); count > 0; --count) {
        const std::string_view key = next_text();
        metadata->emplace(key, next_text());
      }
      next_->metadata = std::move(metadata);
    }
    for (auto count = manifest.erased_names(); count > 0; --count) next_->arrays.erase(next_text());
  }

  void read_packs(std::uint64_t store, int ranks, const std::shared_ptr<Pools>& pools) {
    store_ = store;
    Packs listed;
    for (const PackRecord* record : *manifest_.packs()) {
      std::shared_ptr<Pack>& pack = listed.emplace_back(directory_.find(record->id()));
      if (!pack) {
        require_sound(record->bytes() <= record->footprint(), "a pack is larger than its block");
        require_sound(record->owner() >= 0 && record->owner() < ranks, "a pack's owner is no rank");
        const ElementType type{record->element_bytes(), record->exponent_bits()};
        require_sound(type.is_valid() && record->bytes() % type.bytes == 0,
                      "a pack is not made of whole elements");
        require_sound(record->home() >= Pack::host_home, "a pack's home is no device");
        pack = std::make_shared<Pack>(pools, record->id(), record->home());
        pack->owner = record->owner();
        pack->store = store;
        pack->bytes = record->bytes();
        pack->footprint = record->footprint();
        pack->type = type;
        pack->knows_values = false;
        if (pack->bytes == 0) pack->replicas[pack->pushed_replica()].finish_writing(nullptr);
        fresh_.insert(pack.get());
        directory_.add(pack);
      }
      // Without the base, this rank rejects the steps, and gets the pack raw.
      if (record->base() != 0) {
        const auto& base = update_.bases[pack.get()] = directory_.find(record->base());
        require_sound(!base || (base != pack && base->bytes == pack->bytes),
                      "a pack does not fit its base");
      }
      if (!record->continues_extent() || update_.packs.empty()) update_.extent_sizes.push_back(0);
      ++update_.extent_sizes.back();
      update_.packs.push_back(pack);
    }
    for (const MoveRecord* move : *manifest_.moves()) {
      require_sound(move->pack_position() < listed.size(), "a value has moved to no pack");
      Pack& pack = *listed[move->pack_position()];
      if (fresh_.contains(&pack))
        pack.moved_values[move->offset()] = {move->first_pack(), move->first_offset()};
    }
  }

  void read_digests() {
    if (manifest_.digests() == nullptr) return;
    std::shared_ptr<Pack> pack;
    for (const schema::DigestRecord* record : *manifest_.digests()) {
      if (!pack || pack->id != record->pack()) pack = directory_.at(record->pack());
      if (fresh_.contains(pack.get())) add_value(*pack, *record);
    }
    for (Pack* each : fresh_) each->knows_values = true;
  }

  Update read_arrays() {
    const bool replaces_all = manifest_.is_whole() && base_.arrays.size() > 0;
    const bool may_keep = replaces_all || manifest_.digests() != nullptr;
    std::unordered_set<std::string_view> names;
    if (replaces_all && manifest_.digests() != nullptr) list_resident_arrays();
    MessageReader shapes({reinterpret_cast<const char*>(manifest_.shapes()->Data()),
                          manifest_.shapes()->size() * sizeof(std::int64_t)});
    std::vector<std::int64_t> shape;
    std::shared_ptr<Pack> pack;
    for (bool is_fresh = false; const ArrayRecord* record : *manifest_.arrays()) {
      if (!pack || pack->id != record->pack())
        is_fresh = fresh_.contains((pack = directory_.at(record->pack())).get());
      shapes.get_into(shape, record->dimensions());
      require_sound(record->dtype() < dtype_count, "an array has an unknown dtype");
      const auto dtype = static_cast<DType>(record->dtype());
      const std::size_t offset = record->offset();
      const std::size_t bytes = byte_size(dtype, Shape(shape));
      require_sound(offset <= pack->bytes && bytes <= pack->bytes - offset,
                    "an array lies outside its pack");
      const Revision array{next_text(), shape, dtype, offset, bytes, pack.get()};
      if (replaces_all) names.insert(array.name);
      if (may_keep && is_in_base(array)) continue;
      if (Pack* twin = resident_twin_of(array)) {
        const auto [alias, keeper] = twin->alias(array);
        next_->arrays.set(alias, keeper);
        continue;
      }
      if (is_fresh) {
        next_->arrays.set(pack->add_revision(array.name, shape, dtype, offset, bytes), pack);
      } else {
        const auto [alias, keeper] = pack->alias(array);
        next_->arrays.set(alias, keeper);
      }
      if (!pack->replicated) update_.bytes += bytes;
    }
    if (replaces_all) {
      for (const Revision* old : base_.arrays.set_after(0)) {
        if (!names.contains(old->name)) next_->arrays.erase(old->name);
      }
    }
    update_.coded = manifest_.coded();
    update_.arrays = manifest_.arrays()->size();
    return std::move(update_);
  }

 private:
  /// Whether the array can stay as the base has it.
  bool is_in_base(const Revision& array) const {
    const Revision* old = next_->arrays.find(array.name);
    if (old == nullptr || old->dtype != array.dtype || !std::ranges::equal(old->shape, array.shape))
      return false;
    if (old->pack == array.pack) return old->offset == array.offset;
    // Small arrays that stayed behind in version after version would each keep a whole pack.
    if (!old->pack->filled_replica() || (old->bytes < old->pack->bytes && !manifest_.is_whole()))
      return false;
    const auto digest = manifest_.digests() ? array.pack->digest_at_commit(array) : std::nullopt;
    return digest && digest == old->pack->digest_at_commit(*old);
  }

  void list_resident_arrays() {
    for (const auto& pack : directory_.all()) {
      if (pack->store == store_ && pack->knows_values && pack->values.size() == 1 &&
          pack->filled_replica())
        resident_.emplace(pack->array_name, pack);
    }
  }

  /// A pack of an older version that has just this array's values, or null. A server may restart
  /// from a version that the follower still holds, though it has heard of later ones.
  Pack* resident_twin_of(const Revision& array) const {
    if (resident_.empty() || array.bytes != array.pack->bytes) return nullptr;
    const std::optional<std::uint64_t> digest = array.pack->digest_at_commit(array);
    for (auto [entry, end] = resident_.equal_range(array.name); digest && entry != end; ++entry) {
      Pack& pack = *entry->second;
      const Pack::Value& value = pack.values[0];
      if (value.offset == 0 && value.bytes == array.bytes && value.digest == digest) return &pack;
    }
    return nullptr;
  }

  std::string_view next_text() {
    require_sound(pieces_read_ < manifest_.lengths()->size(), "a name is missing");
    return text_.get_bytes(manifest_.lengths()->Get(pieces_read_++));
  }

  const schema::Manifest& manifest_;
  const Version& base_;
  PackDirectory& directory_;
  const std::shared_ptr<Version> next_;
  Update update_{next_};
  MessageReader text_{
      {reinterpret_cast<const char*>(manifest_.text()->data()), manifest_.text()->size()}};
  std::uint32_t pieces_read_ = 0;
  std::uint64_t store_ = 0;
  /// Packs of one array each, by its name.
  std::unordered_multimap<std::string_view, std::shared_ptr<Pack>> resident_;
  /// The packs that were made for this manifest. Other threads may be using the rest.
  std::unordered_set<Pack*> fresh_;
};

}  // namespace

Update list_changes(VersionRef version, std::uint64_t base, PackDirectory& directory,
                    std::optional<int> server) {
  Update update{.version = std::move(version), .base = base, .server = server};
  update.revisions = update.version->arrays.set_after(base);
  update.arrays = update.revisions.size();
  std::unordered_set<Pack*> listed;
  for (const Pack* last_seen = nullptr; const Revision* revision : update.revisions) {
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
  for (const Revision* array : update.revisions) extents += array->shape.size();
  const std::size_t size = text_bytes + 4 * texts + 8 * extents + sizeof(ArrayRecord) * arrays +
                           std::span(packs).size_bytes() + std::span(moves).size_bytes() +
                           std::span(digests).size_bytes() + 512;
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
  const auto records = builder.CreateVectorOfStructs<ArrayRecord>(
      arrays, [&](std::size_t index, ArrayRecord* record) {
        const Revision& array = *update.revisions[index];
        for (const std::int64_t count : array.shape) *extent++ = count;
        *record = {array.pack->id, array.offset, static_cast<std::uint32_t>(array.shape.size()),
                   static_cast<std::uint32_t>(array.dtype)};
      });
  return builder.finish(schema::CreateManifest(
      builder, version.number(), has_metadata, version.bytes_written,
      builder.CreateVectorOfStructs(packs), builder.CreateVectorOfStructs(moves), records, shapes,
      metadata.size(), update.erased.size(), all_text, lengths, update.coded, is_whole,
      update.server ? builder.CreateVectorOfStructs(digests) : 0));
}

Update read_manifest(const Message& manifest, const Version& base, const ManifestTarget& target,
                     const std::shared_ptr<Pools>& pools, PackDirectory& directory) {
  const auto* table = verified<schema::Manifest>(manifest);
  require_sound(table != nullptr && is_aligned(table->packs()) && is_aligned(table->moves()) &&
                    is_aligned(table->arrays()) && is_aligned(table->digests()),
                "it does not follow its schema");
  ManifestReader reader(*table, base, table->version() + target.number_offset, directory);
  reader.read_packs(target.store, target.ranks, pools);
  reader.read_digests();
  return reader.read_arrays();
}

}  // namespace repliq::detail
