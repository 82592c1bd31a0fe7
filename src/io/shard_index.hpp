#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "io/file.hpp"

namespace repliq::detail {

inline constexpr std::string_view index_suffix = ".index.json";

/// The index of a sharded checkpoint, as Hugging Face writes it.
struct ShardIndex {
  /// For each array, its file, relative to the index.
  std::map<std::string, std::string> file_of;

  std::set<std::string> files() const;
};

ShardIndex read_index(const InputFile& file);
std::string write_index(const ShardIndex& index, std::uint64_t total_bytes, const Path& path);

}  // namespace repliq::detail
