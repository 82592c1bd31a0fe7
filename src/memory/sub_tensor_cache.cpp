#include "memory/sub_tensor_cache.hpp"

#include <utility>

#include "core/array_access.hpp"
#include "memory/array_copy.hpp"

namespace repliq::detail {

SubTensors SubTensorCache::get(Pools& pools, const SubTensorLayout& layout, Queue queue) {
  const Shape count{layout.count};
  const std::size_t bytes = byte_size(DType::i64, count);
  Table table = find(layout.iterated);
  if (!table.on_host) {
    // Outside the lock, since a lack of memory purges this cache.
    table = make_table(pools, layout, queue.device);
    const std::size_t copies = queue.device.is_host() ? 1 : 2;
    const std::size_t keys = 2 * layout.iterated.size() * sizeof(SubTensorLayout::Axis);
    insert(
        {layout.iterated, table, copies * round_up(bytes, block_alignment) + keys + sizeof(Entry)});
  }
  const auto as_array = [&](const std::shared_ptr<BlockStorage>& storage, Queue user) {
    return ArrayAccess::make(lease_to_queue(storage, pools.shared_backend(), user),
                             {storage->data(), bytes}, DType::i64, count, user.device, false);
  };
  return {layout.shape, layout.strides, as_array(table.on_host, {}),
          as_array(table.on_device, queue)};
}

SubTensorCache::Table SubTensorCache::make_table(Pools& pools, const SubTensorLayout& layout,
                                                 Device device) {
  const std::size_t bytes = byte_size(DType::i64, {layout.count});
  const auto host =
      std::make_shared<BlockStorage>(pools.on(device, MemoryKind::host).allocate(bytes));
  layout.write_offsets(reinterpret_cast<std::int64_t*>(host->data()));
  if (device.is_host()) return {host, host};

  // Waiting for the upload, which only a miss pays for, makes the table ready on every stream.
  const auto gpu = std::make_shared<BlockStorage>(pools.on(device).allocate(bytes));
  Uploader uploader(pools, device);
  const auto until_uploaded = lease_to_queue(gpu, pools.shared_backend(), uploader.queue());
  upload_values(pools, uploader, gpu->data(),
                Array::borrow(host->data(), DType::i64, {layout.count}));
  wait(pools.backend().record(uploader.queue()));
  return {host, gpu};
}

SubTensorCache::Table SubTensorCache::find(const Key& key) {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) {
    ++stats_.misses;
    return {};
  }
  ++stats_.hits;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->table;
}

void SubTensorCache::insert(Entry entry) {
  if (entry.bytes > limit_) return;
  std::list<Entry> added{std::move(entry)};
  const std::lock_guard lock(mutex_);
  // Another thread may have missed on the same key.
  if (!by_key_.emplace(added.front().key, added.begin()).second) return;
  stats_.bytes += added.front().bytes;
  entries_.splice(entries_.begin(), added);
  for (; stats_.bytes > limit_; entries_.pop_back()) {
    stats_.bytes -= entries_.back().bytes;
    by_key_.erase(entries_.back().key);
  }
}

SubTensorCacheStats SubTensorCache::stats() const {
  const std::lock_guard lock(mutex_);
  return {entries_.size(), stats_.bytes, stats_.hits, stats_.misses};
}

void SubTensorCache::purge() {
  const std::lock_guard lock(mutex_);
  by_key_.clear();
  entries_.clear();
  stats_.bytes = 0;
}

}  // namespace repliq::detail
