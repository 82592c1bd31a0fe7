#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/header.hpp"

namespace repliq::detail {

/// One version of a checkpoint, whose headers have all been checked. Each name is in one shard.
struct OpenCheckpoint {
  struct Shard {
    InputFile file;
    std::vector<Header::Entry> entries;
  };

  std::optional<InputFile> index;
  std::vector<Shard> shards;
  Metadata metadata;
  /// The arrays that the index names and no shard has.
  std::vector<std::string> absent;
  std::vector<std::string> warnings;

  /// Whether a save has put another version in its place. This one can still be read, unless the
  /// save ran on another host or some shards had to be closed.
  bool was_replaced() const;
};

OpenCheckpoint open_checkpoint(const Path& path);

}  // namespace repliq::detail
