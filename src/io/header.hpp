#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <repliq/array.hpp>
#include <repliq/snapshot.hpp>

#include "io/file.hpp"

// A safetensors file is the length of its header in 8 bytes, the header in JSON, and the arrays.
namespace repliq::detail {

inline constexpr std::uint64_t largest_header_bytes = 100'000'000;

struct Header {
  struct Entry {
    ArrayInfo info;
    /// From the start of the file.
    std::uint64_t offset;
  };

  /// In the order of the file.
  std::vector<Entry> entries;
  Metadata metadata;
};

/// Throws unless the header is sound, and its arrays fill the rest of the file exactly.
Header read_header(const InputFile& file);

/// The start of a file in which `arrays` follow in order. `path` is for errors.
std::string write_header(std::span<const ArrayInfo> arrays, const Metadata& metadata,
                         const Path& path);

}  // namespace repliq::detail
