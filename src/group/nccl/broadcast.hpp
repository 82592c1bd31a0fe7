#pragma once

#include <memory>
#include <vector>

#include "group/nccl/clique.hpp"
#include "group/transport.hpp"
#include "memory/pools.hpp"

namespace repliq::detail {

/// Broadcasts extents straight between replicas, one group of calls for each bucket's worth.
class NcclBroadcast final : public Transfer {
 public:
  NcclBroadcast(Clique& clique, Pools& pools, std::vector<Extent> extents, std::size_t bucket_bytes,
                Traffic& traffic);

  void run(Call& call, Supply& supply) override;

 private:
  using Bucket = std::vector<Slice>;

  void enqueue(const Bucket& bucket, const Clique::Member& member) const;
  bool needs_scratch(const Extent& extent, const Clique::Member& member) const;
  int nccl_root(const Extent& extent) const {
    return clique_.nccl_ranks_of(extent.root)[extent.origin];
  }
  const Clique::Member* sender(const Extent& extent) const;

  Clique& clique_;
  Traffic& traffic_;
  std::vector<Extent> extents_;
  std::vector<Bucket> buckets_;
  /// Every member must receive. A GPU that has the bytes already, and whose readers may be using
  /// them, receives here.
  std::vector<Block> scratch_;
};

}  // namespace repliq::detail
