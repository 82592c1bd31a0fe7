#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <repliq/box.hpp>

#include "core/wire.hpp"

namespace repliq::detail {

/// What a rank tells the others of a shard that it is about to commit.
struct ShardInfo {
  std::string name;
  DType given_dtype;
  DType stored_dtype;
  Shape whole;
  Box box;
  /// The position of the rank's first shard with the very same values, under a tied name or this.
  std::size_t source;
};

Message describe_shards(std::span<const ShardInfo> shards);

/// Which rank is to keep which box of each array in a collective commit. It does no I/O, and is the
/// same on every rank.
struct ShardPlan {
  /// One rank's shard, by its position there.
  struct Holder {
    int rank;
    std::size_t shard;
  };
  struct Piece {
    Box box;
    Holder holder;
  };
  struct Entry {
    std::string name;
    DType dtype;
    Shape shape;
    /// They do not overlap, and cover the array. An empty one has none.
    std::vector<Piece> pieces{};
  };
  /// A box of which several shards have the values, and must agree on them.
  struct Overlap {
    std::size_t array;
    Box box;
    std::vector<Holder> holders;
  };

  /// From each rank's describe_shards. Throws, naming the array, if they leave a gap or differ on a
  /// shape or a dtype.
  explicit ShardPlan(std::span<const Message> descriptions);

  /// In the order in which the ranks first name them.
  std::vector<Entry> arrays;
  std::vector<Overlap> overlaps;
};

}  // namespace repliq::detail
