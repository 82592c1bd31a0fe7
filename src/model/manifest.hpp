#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "core/wire.hpp"
#include "model/pack_directory.hpp"
#include "model/version.hpp"

// A manifest tells ranks that have one version how to build a later one.
namespace repliq::detail {

/// A version, and the packs that must be sent for it.
struct PushPlan {
  /// A pack of one array that is built from an older one and a delta.
  struct Patch {
    std::shared_ptr<Pack> pack;
    std::shared_ptr<Pack> base;
    std::size_t width;
  };

  VersionRef version;
  Packs packs;
  /// How many of `packs` make up each extent.
  std::vector<std::size_t> extent_sizes;
  std::size_t arrays = 0;
  std::size_t bytes = 0;
  /// These are not among `packs`.
  std::vector<Patch> patches{};
};

struct Changes {
  VersionRef version;
  /// The version that the other ranks have.
  std::uint64_t base;
  /// Every name that they have and `version` has not. There may be others among them.
  std::vector<std::string_view> erased;
  /// Asked of each unsent pack, in the order of the patches. Returns its base, or null to send it
  /// whole.
  std::function<std::shared_ptr<Pack>(const Revision&)> patch{};
};

/// Packs that follow each other in memory join into extents of up to `longest`. Returns how many
/// packs each has.
std::vector<std::size_t> group_into_extents(const Packs& packs, std::size_t longest);

std::pair<PushPlan, Message> write_manifest(const Changes& changes, std::size_t longest_extent,
                                            PackDirectory& directory);

/// The plan's packs have no memory yet.
PushPlan read_manifest(std::string_view manifest, const Version& base,
                       const std::shared_ptr<Pools>& pools, PackDirectory& directory);

/// The manifest of a lazy store, which says nothing of how bytes are to move.
Message write_description(const Version& version, const Version& base);
VersionRef read_description(std::string_view description, const Version& base, std::uint64_t store,
                            const std::shared_ptr<Pools>& pools, PackDirectory& directory);

}  // namespace repliq::detail
