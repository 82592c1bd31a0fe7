#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <repliq/memory.hpp>

#include "core/sub_tensor.hpp"
#include "memory/pools.hpp"
#include "memory/storage.hpp"

namespace repliq::detail {

/// One device's tables of sub-tensor offsets. The least recently used go first. Thread-safe.
class SubTensorCache final : public Reclaimable {
 public:
  explicit SubTensorCache(std::size_t limit) : limit_(limit) {}

  SubTensors get(Pools& pools, const SubTensorLayout& layout, Queue queue);
  SubTensorCacheStats stats() const;
  void purge() override;

 private:
  using Key = std::vector<SubTensorLayout::Axis>;
  struct Table {
    std::shared_ptr<BlockStorage> on_host;
    std::shared_ptr<BlockStorage> on_device;
  };
  struct Entry {
    Key key;
    Table table;
    std::size_t bytes;
  };

  static Table make_table(Pools& pools, const SubTensorLayout& layout, Device device);
  Table find(const Key& key);
  void insert(Entry entry);

  const std::size_t limit_;
  mutable std::mutex mutex_;
  /// The most recently used first.
  std::list<Entry> entries_;
  std::map<Key, std::list<Entry>::iterator> by_key_;
  SubTensorCacheStats stats_;
};

}  // namespace repliq::detail
