#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "core/forks.hpp"

namespace repliq::detail {

/// Maps a part of a file over reserved addresses, so that writes reach the file. In the child of a
/// fork the mapping turns private, and the child's writes stay its own.
///
/// The addresses and the descriptor must outlast the result, which is null if errno has an error.
std::unique_ptr<ForkHook> map_shared(std::span<std::byte> at, int file, std::size_t offset,
                                     int access);

}  // namespace repliq::detail
