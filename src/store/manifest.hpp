#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/wire.hpp"
#include "store/version.hpp"

// A manifest tells ranks that have one version how to build a later one.
namespace repliq::detail {

/// The packs of a store that this rank still has, so that a rename can refer to one.
class PackDirectory {
 public:
  void add(const std::shared_ptr<Pack>& pack);
  std::shared_ptr<Pack> at(std::uint64_t id) const;

 private:
  std::unordered_map<std::uint64_t, std::weak_ptr<Pack>> packs_;
  std::size_t next_sweep_ = 64;
};

/// A version, and the packs that must be sent for it.
struct Shipment {
  VersionRef version;
  Packs packs;
  /// How many of `packs` make up each extent.
  std::vector<std::size_t> extent_sizes;
  std::size_t arrays = 0;
  std::size_t bytes = 0;
};

struct Changes {
  VersionRef version;
  /// The version that the other ranks have.
  std::uint64_t base;
  /// Every name that they have and `version` has not. There may be others among them.
  std::vector<std::string_view> erased;
};

/// Packs that follow each other in memory join into extents of up to `longest_extent`.
std::pair<Shipment, Message> write_manifest(const Changes& changes, std::size_t longest_extent,
                                            PackDirectory& directory);

/// The shipment's packs have no memory yet.
Shipment read_manifest(std::string_view manifest, const Version& base,
                       const std::shared_ptr<Pools>& pools, PackDirectory& directory);

}  // namespace repliq::detail
