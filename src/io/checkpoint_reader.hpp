#pragma once

#include <string>
#include <vector>

#include "io/header.hpp"

namespace repliq::detail {

inline constexpr std::string_view default_file_name = "model.safetensors";

/// A checkpoint whose headers have all been checked.
struct OpenCheckpoint {
  struct Shard {
    InputFile file;
    std::vector<Header::Entry> entries;
  };

  std::vector<Shard> shards;
  Metadata metadata;
  std::vector<std::string> warnings;
};

OpenCheckpoint open_checkpoint(const Path& path);

}  // namespace repliq::detail
