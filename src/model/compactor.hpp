#pragma once

#include <cstddef>

#include "model/packer.hpp"
#include "model/version.hpp"

namespace repliq::detail {

/// Keeps a store's memory in proportion to its arrays. A small array that outlives those
/// it shares a pack with would keep all of that pack, so now and then the writer copies such arrays
/// into new packs, which travel with the version that it is making.
class Compactor {
 public:
  /// For each version that this rank makes, before anyone can read it. Most calls only count. It
  /// leaves the version as it is if memory is short.
  void tidy(Version& next, const Packer& packer);

 private:
  /// Since the last search.
  std::size_t packed_bytes_ = 0;
  std::size_t most_arrays_ = 0;
  std::size_t versions_ = 0;
  /// In the small arrays that it found.
  std::size_t kept_bytes_ = 0;
};

}  // namespace repliq::detail
