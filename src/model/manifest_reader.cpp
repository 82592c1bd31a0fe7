#include <algorithm>
#include <unordered_set>
#include <utility>

#include <manifest_generated.h>

#include "core/schema.hpp"
#include "model/commit_digests.hpp"
#include "model/manifest.hpp"

namespace repliq::detail {
namespace {

void require_sound(bool holds, std::string_view fault) {
  if (!holds) fail(ErrorCode::transport, "a manifest is damaged: {}", fault);
}

/// Gives a new pack the slices of an older one that has the same bytes.
void take_over_slices(const Revision& array, const Pack& old, PackDirectory& directory) {
  for (const auto& had : old.filled_slices()) {
    const Pack::Replica& memory = had->replicas.back();
    const std::shared_ptr<Pack> slice = array.pack->slice(array, had->slicing->box);
    slice->values = had->values;
    slice->knows_values = true;
    slice->replicas.back().loan =
        memory.loan ? memory.loan : std::shared_ptr<std::byte>(had, memory.data());
    slice->replicas.back().finish_writing(nullptr);
    directory.add(slice);
  }
}

/// Builds a version from a manifest whose lists lie inside it, and checks what they say.
class ManifestReader {
 public:
  ManifestReader(const schema::Manifest& manifest, const Version& base, std::uint64_t number,
                 PackDirectory& directory)
      : manifest_(manifest), base_(base), directory_(directory), next_(base.successor(number)) {
    require_sound(next_->number() > base.number(), "its version does not follow this rank's");
    next_->bytes_written = manifest.bytes_written();
    next_->id = manifest.id();
    next_->writer_version = manifest.writer_version();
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
    pools_ = pools;
    Packs listed;
    for (const schema::PackRecord* record : *manifest_.packs()) {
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
    for (const schema::MoveRecord* move : *manifest_.moves()) {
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
    may_keep_ = replaces_all || manifest_.digests() != nullptr;
    std::unordered_set<std::string_view> names;
    if (replaces_all && manifest_.digests() != nullptr) list_resident_arrays();
    std::vector<std::int64_t> shape;
    for (std::size_t position = 0; const schema::ArrayRecord* record : *manifest_.arrays()) {
      shapes_.get_into(shape, record->dimensions());
      require_sound(record->dtype() < dtype_count, "an array has an unknown dtype");
      const auto dtype = static_cast<DType>(record->dtype());
      Revision array{next_text(), shape, dtype, record->offset(), byte_size(dtype, Shape(shape)),
                     nullptr};
      if (replaces_all) names.insert(array.name);
      if (next_part_of(position) != nullptr) {
        set_sharded(array, record->pack(), position);
      } else {
        set_plain(place(array, record->pack()));
      }
      ++position;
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
  /// Gives the values their pack, which becomes pack_.
  const Revision& place(Revision& values, std::uint64_t pack) {
    if (!pack_ || pack_->id != pack)
      is_fresh_ = fresh_.contains((pack_ = directory_.at(pack)).get());
    require_sound(values.offset <= pack_->bytes && values.bytes <= pack_->bytes - values.offset,
                  "an array lies outside its pack");
    values.pack = pack_.get();
    return values;
  }

  void set_plain(const Revision& array) {
    if (may_keep_ && can_stay(next_->arrays.find(array.name), array)) return;
    Pack* const twin = resident_twin_of(array);
    if (is_fresh_ && twin == nullptr) {
      next_->arrays.set(
          pack_->add_revision(array.name, array.shape, array.dtype, array.offset, array.bytes),
          pack_);
    } else {
      const auto [alias, keeper] = (twin != nullptr ? *twin : *pack_).alias(array);
      next_->arrays.set(alias, keeper);
    }
    if (!pack_->replicated && twin == nullptr) update_.bytes += array.bytes;
  }

  const schema::PartRecord* next_part_of(std::size_t array_position) const {
    const schema::PartRecord* part = parts_read_ < flatbuffers::VectorLength(manifest_.parts())
                                         ? manifest_.parts()->Get(parts_read_)
                                         : nullptr;
    return part != nullptr && part->array_position() == array_position ? part : nullptr;
  }

  void set_sharded(const Revision& array, std::uint64_t id, std::size_t position) {
    const auto whole = std::make_shared<Pack>(pools_, id, Pack::host_home);
    whole->store = store_;
    const Revision* old = may_keep_ ? next_->arrays.find(array.name) : nullptr;
    const std::span<const Part> old_parts =
        old != nullptr ? old->pack->parts : std::span<const Part>();
    std::size_t bytes_left = array.bytes;
    std::vector<std::int64_t> start;
    std::vector<std::int64_t> shape;
    for (; const schema::PartRecord* record = next_part_of(position); ++parts_read_) {
      shapes_.get_into(start, array.shape.size());
      shapes_.get_into(shape, array.shape.size());
      const Box box{start, shape};
      require_sound(fits_in(box, array.shape) && !is_empty(box), "a box lies outside its array");
      const std::string name = name_of_part(array.name, box);
      Revision values{
          name, shape, array.dtype, record->offset(), byte_size(array.dtype, box.shape), nullptr};
      require_sound(values.bytes <= bytes_left, "an array's boxes overlap");
      bytes_left -= values.bytes;
      const std::size_t index = whole->parts.size();
      const bool has_old = index < old_parts.size() && old_parts[index].box == box;
      whole->parts.push_back(
          make_part(box, place(values, record->pack()), has_old ? &old_parts[index] : nullptr));
    }
    require_sound(bytes_left == 0, "an array's boxes leave a gap");
    next_->arrays.set(whole->add_revision(array.name, array.shape, array.dtype, 0, array.bytes),
                      whole);
  }

  Part make_part(const Box& box, const Revision& values, const Part* old) {
    if (old != nullptr && can_stay(old->values, values)) return *old;
    update_.bytes += values.bytes;
    if (is_fresh_)
      return {box,
              &pack_->add_revision(values.name, values.shape, values.dtype, values.offset,
                                   values.bytes),
              pack_};
    const auto [alias, keeper] = pack_->alias(values);
    return {box, &alias, keeper};
  }

  /// Whether `old`, which may be null, can stay in place of the values in pack_. If only slices of
  /// it are resident, and it has the same bytes, those stay.
  bool can_stay(const Revision* old, const Revision& values) {
    if (old == nullptr || old->dtype != values.dtype ||
        !std::ranges::equal(old->shape, values.shape))
      return false;
    if (old->pack == values.pack) return old->offset == values.offset;
    const auto digest = manifest_.digests() ? values.pack->digest_at_commit(values) : std::nullopt;
    if (!digest || digest != old->pack->digest_at_commit(*old)) return false;
    // Small arrays that stayed behind in version after version would each keep a whole pack.
    if (old->pack->filled_replica()) return old->bytes == old->pack->bytes || manifest_.is_whole();
    if (is_fresh_ && pack_->array_name.empty() && values.bytes == pack_->bytes) {
      take_over_slices(
          pack_->add_revision(values.name, values.shape, values.dtype, 0, values.bytes), *old->pack,
          directory_);
    }
    return false;
  }

  void list_resident_arrays() {
    for (const auto& pack : directory_.all()) {
      if (pack->store == store_ && !pack->slicing && pack->knows_values &&
          pack->values.size() == 1 && pack->filled_replica())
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
  MessageReader shapes_{{reinterpret_cast<const char*>(manifest_.shapes()->Data()),
                         manifest_.shapes()->size() * sizeof(std::int64_t)}};
  std::uint32_t parts_read_ = 0;
  std::uint64_t store_ = 0;
  std::shared_ptr<Pools> pools_;
  /// Whether arrays of the base may stay in place of those that the manifest has.
  bool may_keep_ = false;
  /// The pack of the values that were read last, and whether it is among fresh_.
  std::shared_ptr<Pack> pack_;
  bool is_fresh_ = false;
  /// Packs of one array each, by its name.
  std::unordered_multimap<std::string_view, std::shared_ptr<Pack>> resident_;
  /// The packs that were made for this manifest. Other threads may be using the rest.
  std::unordered_set<Pack*> fresh_;
};

}  // namespace

Update read_manifest(const Message& manifest, const Version& base, const ManifestTarget& target,
                     const std::shared_ptr<Pools>& pools, PackDirectory& directory) {
  const auto* table = verified<schema::Manifest>(manifest);
  require_sound(table != nullptr && is_aligned(table->packs()) && is_aligned(table->moves()) &&
                    is_aligned(table->arrays()) && is_aligned(table->digests()) &&
                    is_aligned(table->parts()),
                "it does not follow its schema");
  ManifestReader reader(*table, base, table->version() + target.number_offset, directory);
  reader.read_packs(target.store, target.ranks, pools);
  reader.read_digests();
  return reader.read_arrays();
}

}  // namespace repliq::detail
