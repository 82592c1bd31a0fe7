#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/wire.hpp"
#include "model/pack_directory.hpp"
#include "model/version.hpp"

// A manifest tells ranks that have one version how to build a later one.
namespace repliq::detail {

/// What a version has changed since `base`, and how a push would send that.
struct Update {
  VersionRef version;
  /// Those that other ranks may lack.
  Packs packs{};
  /// How many of `packs` make up each extent. If it is empty, each is one.
  std::vector<std::size_t> extent_sizes{};
  /// How many arrays were set, and the size of those among them that other ranks may lack.
  std::size_t arrays = 0;
  std::size_t bytes = 0;
  /// Whether a push may code the packs, and for some the older pack that their steps start from.
  /// That is null on a rank which no longer has it.
  bool coded = false;
  std::unordered_map<const Pack*, std::shared_ptr<Pack>> bases{};

  // Only on the rank that writes the manifest.
  std::uint64_t base = 0;
  std::vector<const Revision*> revisions{};
  /// Every name that `base` has and `version` has not. There may be others among them.
  std::vector<std::string_view> erased{};
  /// For followers: the peer that answers for every pack. They get the packs' digests too.
  std::optional<int> server{};
};

/// Leaves `erased` to the caller. The directory learns of the packs, as other ranks will name them.
Update list_changes(VersionRef version, std::uint64_t base, PackDirectory& directory,
                    std::optional<int> server = {});
/// The same with `erased`, from a `base` that is still there, or else from nothing.
Update list_changes_from(const Version* base, VersionRef version, PackDirectory& directory,
                         std::optional<int> server = {});

/// Packs that follow each other in memory join into extents of up to `longest`. Returns how many
/// packs each has.
std::vector<std::size_t> group_into_extents(const Packs& packs, std::size_t longest);

Message write_manifest(const Update& update);

struct ManifestTarget {
  /// The key that new packs get.
  std::uint64_t store;
  /// Their owners must be below this.
  int ranks;
  /// Is added to the number of the version.
  std::uint64_t number_offset = 0;
};

/// Packs that are new to the directory have no memory yet. Where the manifest has digests, an array
/// that is resident in `base` with the same values stays as it is.
Update read_manifest(const Message& manifest, const Version& base, const ManifestTarget& target,
                     const std::shared_ptr<Pools>& pools, PackDirectory& directory);

}  // namespace repliq::detail
