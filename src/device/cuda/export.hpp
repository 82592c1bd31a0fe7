#pragma once

#include <cstddef>
#include <memory>

#include "device/backend.hpp"
#include "device/cuda/upstreams.hpp"

// As Backend::piece_at, export_piece and import_pieces.
namespace repliq::detail {

HeapPiece find_heap_piece(int ordinal, const std::byte* address);
Descriptor export_heap_piece(int ordinal, const HeapPiece& piece);
std::shared_ptr<std::byte> import_heap_pieces(int ordinal, std::span<const std::uint64_t> sizes,
                                              FunctionRef<Descriptor()> next_piece,
                                              const SharedGate& gate);

}  // namespace repliq::detail
