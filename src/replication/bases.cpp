#include "replication/bases.hpp"

#include <algorithm>

namespace repliq::detail {
namespace {

/// The pack itself, or if a GPU has it, a copy in host memory. That does not depend on when the
/// pack's other users let go of it.
std::shared_ptr<Pack> without_gpus(Pack& pack) {
  const std::size_t index = pack.filled_replica().value();
  if (index == pack.host_replica()) return pack.shared_from_this();
  std::shared_ptr<Pack> copy = pack.stand_in(pack.on_host ? Pack::host_home : pack.home);
  copy->array_name = {};
  copy->replicas[index].loan = {pack.shared_from_this(), pack.replicas[index].data()};
  copy->replicas[index].finish_writing(pack.replicas[index].ready);
  copy->copy_to(copy->host_replica());
  pack.hold_until(copy->replicas.back().ready);
  copy->free_gpu_replicas();
  return copy;
}

}  // namespace

Base as_base(const std::shared_ptr<Pack>& pack, Device device) {
  const auto index = pack ? pack->filled_replica(pack->replica_on(device)) : std::nullopt;
  if (!index || (device.is_host() && *index != pack->host_replica())) return {};
  const Pack::Replica& replica = pack->replicas[*index];
  return {{pack, replica.data()}, pack->device_of(*index), replica.ready};
}

void Bases::drop_readers(Kept& kept, FunctionRef<bool(int)> is_meant) {
  for (Held& held : kept.held) std::erase_if(held.ranks, is_meant);
  std::erase_if(kept.held, [](const Held& each) { return each.ranks.empty(); });
}

void Bases::move_rank(Kept& kept, int rank, const std::shared_ptr<Pack>& pack) {
  drop_readers(kept, [&](int each) { return each == rank; });
  auto held = std::ranges::find(kept.held, pack, &Held::pack);
  if (held == kept.held.end()) held = kept.held.insert(held, {pack, {}});
  held->ranks.push_back(rank);
  if (kept.held.size() > most_per_array)
    drop_least_needed(kept, [&](const Held& each) { return each.pack != pack; });
}

/// Of those that fewest ranks have, the oldest is the next to be needed if readers take turns.
void Bases::drop_least_needed(Kept& kept, FunctionRef<bool(const Held&)> may_go) {
  const auto ranks_of = [&](const Held& each) {
    return may_go(each) ? each.ranks.size() : unlimited;
  };
  kept.held.erase(std::prev(
      std::ranges::min_element(kept.held.rbegin(), kept.held.rend(), {}, ranks_of).base()));
}

const Bases::Held* Bases::held_as(Lineage lineage, std::uint64_t id) const {
  const auto found = kept_.find(lineage);
  if (found == kept_.end()) return nullptr;
  const std::vector<Held>& all = found->second.held;
  const auto held = std::ranges::find(all, id, [](const Held& each) { return each.pack->id; });
  return held != all.end() ? &*held : nullptr;
}

/// A reader that asks for other boxes at each version must not pile up more than the whole.
void Bases::note_slice(const std::shared_ptr<Pack>& slice) {
  const Lineage lineage = slice->lineage();
  const auto whole = kept_.find({lineage.first, lineage.second - slice->slice_key()});
  if (whole == kept_.end()) return;
  auto& slices = whole->second.slices;
  std::erase_if(slices, [&](const auto& each) { return each.first == lineage; });
  std::size_t bytes = slice->bytes;
  for (const auto& [other, size] : slices) bytes += size;
  for (; bytes > slice->slicing->whole_bytes; slices.erase(slices.begin())) {
    bytes -= slices.front().second;
    kept_.erase(slices.front().first);
  }
  slices.emplace_back(lineage, slice->bytes);
  move_rank(kept_[lineage], rank_, slice);
}

void Bases::note(int rank, const std::shared_ptr<Pack>& pack) {
  const std::lock_guard lock(mutex_);
  if (pack->slicing) return note_slice(pack);
  if (const auto found = kept_.find(pack->lineage()); found != kept_.end())
    move_rank(found->second, rank, pack);
}

std::shared_ptr<Pack> Bases::own_for(const Pack& pack) const {
  const std::lock_guard lock(mutex_);
  const auto found = kept_.find(pack.lineage());
  if (found == kept_.end()) return nullptr;
  for (const Held& held : found->second.held) {
    if (std::ranges::count(held.ranks, rank_) > 0 && held.pack->bytes == pack.bytes)
      return held.pack;
  }
  return nullptr;
}

std::shared_ptr<Pack> Bases::find_for(const Pack& pack, std::uint64_t id) const {
  std::shared_ptr<Pack> base = local_.directory.find(id);
  if (base && pack.store != 0 && base->store != pack.store) return nullptr;
  const std::lock_guard lock(mutex_);
  if (const Held* held = held_as(pack.lineage(), id); held != nullptr && !base) base = held->pack;
  return base && base->bytes == pack.bytes && base->filled_replica() ? base : nullptr;
}

void Bases::note_added(const Pack& pack) {
  const std::lock_guard lock(mutex_);
  Kept& kept = kept_[pack.lineage()];
  ++kept.names;
  kept.writer = pack.owner;
}

void Bases::note_dropped(Pack& pack, FunctionRef<std::size_t()> held_elsewhere) {
  const std::lock_guard lock(mutex_);
  const auto found = kept_.find(pack.lineage());
  if (found == kept_.end()) return;
  Kept& kept = found->second;
  if (!local_.backend().is_host()) {
    retired_[pack.id] = {pack.lineage(), pack.weak_from_this()};
    for (const auto& slice : pack.filled_slices()) retired_[slice->id] = {slice->lineage(), slice};
  }
  if (--kept.names == 0) {
    for (const auto& [lineage, bytes] : kept.slices) kept_.erase(lineage);
    kept_.erase(found);
    return;
  }
  if (kept.writer != rank_) {
    // A former writer starts from what it wrote, and keeps nothing for other ranks.
    if (pack.owner == rank_) move_rank(kept, rank_, pack.shared_from_this());
    drop_readers(kept, [&](int rank) { return rank >= 0 && rank != rank_; });
  }
  const auto costs_memory = [](const Held& held) { return held.pack.use_count() == 1; };
  std::size_t copies = std::ranges::count_if(kept.held, costs_memory);
  const std::size_t room =
      copies > 0 ? most_per_array - std::min(most_per_array, held_elsewhere()) : 0;
  for (; copies > room; --copies) drop_least_needed(kept, costs_memory);
}

void Bases::keep(Pack& pack) try {
  const std::shared_ptr<Pack> base = without_gpus(pack);
  const std::lock_guard lock(mutex_);
  move_rank(kept_[pack.lineage()], rank_, base);
} catch (const std::exception&) {
  // The next value travels without it.
}

void Bases::forget_store(std::uint64_t store) {
  const std::lock_guard lock(mutex_);
  kept_.erase(kept_.lower_bound({store, 0}), kept_.lower_bound({store + 1, 0}));
}

void Bases::forget_reader(std::uint64_t store, int reader) {
  const std::lock_guard lock(mutex_);
  const auto end = kept_.lower_bound({store + 1, 0});
  for (auto entry = kept_.lower_bound({store, 0}); entry != end; ++entry)
    drop_readers(entry->second, [&](int each) { return each == reader; });
}

void Bases::leave_gpus() {
  Packs unused;
  std::unique_lock lock(mutex_);
  std::erase_if(retired_, [&](const auto& entry) {
    const auto& [lineage, pack] = entry.second;
    const Held* held = pack.use_count() == 1 ? held_as(lineage, entry.first) : nullptr;
    if (held != nullptr) unused.push_back(held->pack);
    return pack.expired();
  });
  // An allocation may purge this cache.
  lock.unlock();
  for (std::shared_ptr<Pack>& each : unused) {
    const std::shared_ptr<Pack> pack = std::move(each);
    // From here on, other threads can come by the pack only under the mutex.
    local_.directory.remove(pack->id);
    try {
      pack->copy_to(pack->host_replica());
    } catch (const std::exception&) {
      // The next value travels without it.
    }
    const std::lock_guard relock(mutex_);
    if (held_as(pack->lineage(), pack->id) == nullptr || pack.use_count() > 2) continue;
    retired_.erase(pack->id);
    if (pack->replicas.back().filled) {
      // Making a copy of the pointer orders this after the last use on any other thread.
      std::shared_ptr(pack)->free_gpu_replicas();
    } else {
      std::erase_if(kept_[pack->lineage()].held,
                    [&](const Held& held) { return held.pack == pack; });
    }
  }
}

void Bases::purge() {
  const std::lock_guard lock(mutex_);
  for (auto& [lineage, kept] : kept_) kept.held.clear();
}

}  // namespace repliq::detail
