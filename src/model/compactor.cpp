#include "model/compactor.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "model/intake.hpp"

namespace repliq::detail {
namespace {

using SmallArrays = std::vector<const Revision*>;

/// The small arrays of old packs that are more than half dead, and that this rank has.
/// `kept_bytes` gets the size of all small arrays.
SmallArrays find_stragglers(const Version& version, const Packs& new_packs,
                            std::size_t& kept_bytes) {
  SmallArrays arrays = version.arrays.set_after(0);
  std::erase_if(arrays, [](const Revision* array) { return array->bytes >= small_array_bytes; });
  std::unordered_map<const Pack*, std::size_t> live_bytes;
  for (const auto& pack : new_packs) live_bytes[pack.get()] = pack->bytes;
  kept_bytes = 0;
  for (const Revision* array : arrays) {
    const std::size_t room = round_up(array->bytes, alignment_for(array->bytes));
    live_bytes[array->pack] += room;
    kept_bytes += room;
  }
  std::erase_if(arrays, [&](const Revision* array) {
    const Pack& pack = *array->pack;
    return 2 * live_bytes[&pack] >= pack.bytes || !pack.filled_replica();
  });
  return arrays;
}

void move_to_new_packs(LocalState& local, Version& next, const SmallArrays& arrays,
                       const Packing& packing) {
  const Queue queue = local.backend().queue(local.current_device(), Lane::peer);
  Packer packer(local, {packing.store, packing.owner, 0, false});
  Intake intake(packer, queue.stream);
  SmallArrays moved;
  std::map<ValueId, const Revision*> copies;  // Tied names stay tied.
  for (const Revision* old : arrays) {
    const Revision*& copy = copies[id_of(*old)];
    if (copy != nullptr) {
      moved.push_back(
          &copy->pack->add_revision(old->name, old->shape, old->dtype, copy->offset, old->bytes));
      continue;
    }
    Pack& pack = *old->pack;
    const Device device = pack.on_host ? Device{} : queue.device;
    pack.copy_to(pack.replica_on(device));
    if (pack.on_host) wait(pack.replicas.back().ready);
    const Array value =
        read_revision(*local.pools, *old, pack.shared_from_this(), device, &queue.stream);
    copy = moved.emplace_back(&intake.copy_in(old->name, value, pack.on_host));
    copy->pack->moved_values[copy->offset] = id_of(*old);
    // The digest carries over where this rank has it, so a copy that has gone bad stays known.
    if (packing.is_lazy)
      copy->pack->values.push_back({copy->offset, old->bytes, old->pack->digest_at_commit(*old)});
  }
  intake.finish();
  for (const auto& pack : packer.seal()) {
    if (!packing.is_lazy) pack->fill_remaining_replicas();
    next.bytes_written += pack->bytes;
  }
  for (const Revision* array : moved) next.arrays.set(*array, array->pack->shared_from_this());
}

}  // namespace

void Compactor::tidy(Version& next, const Packer& packer) try {
  for (const auto& pack : packer.packs()) {
    if (pack->bytes <= shared_pack_bytes) packed_bytes_ += pack->bytes;
  }
  // A search visits every array, so it waits until enough may have died to pay for that.
  constexpr std::size_t negligible_bytes = 4 * mib;
  const bool may_have_halved =
      packed_bytes_ > 8 * next.arrays.size() || next.arrays.size() < most_arrays_ / 2;
  const bool has_piled_up = packed_bytes_ > std::max(2 * kept_bytes_, negligible_bytes);
  const bool is_due = ++versions_ >= 16 && packed_bytes_ + kept_bytes_ > negligible_bytes;
  most_arrays_ = std::max(most_arrays_, next.arrays.size());
  if (!may_have_halved || !(has_piled_up || is_due)) return;
  versions_ = 0;
  packed_bytes_ = 0;
  most_arrays_ = next.arrays.size();
  move_to_new_packs(packer.local(), next, find_stragglers(next, packer.packs(), kept_bytes_),
                    packer.packing());
} catch (const std::bad_alloc&) {
  // The old packs still serve.
}

}  // namespace repliq::detail
