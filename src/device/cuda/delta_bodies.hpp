#pragma once

#include <cstddef>
#include <cstdint>

#include "core/delta_format.hpp"

// What one GPU thread does in each pass over a delta. No thread needs another of the same pass.
namespace repliq::detail {

struct DeltaArgs {
  enum class Pass {
    compare,  ///< A thread for each 8 elements writes a byte of `masks`.
    count,    ///< A thread for each tile writes its code.
    emit,     ///< A thread for each tile writes its body.
    patch,    ///< A thread for each tile applies its body.
  };

  Pass pass;
  DeltaShape shape;
  /// Both aligned to 16 bytes.
  std::byte* values;
  const std::byte* base;
  /// One bit for each element of each tile.
  std::uint32_t* masks;
  /// Where each tile's body lies in the delta.
  const std::uint32_t* offsets;
  std::byte* delta;

  REPLIQ_HOST_DEVICE std::size_t threads() const {
    return shape.tiles() * (pass == Pass::compare ? tile_elements / 8 : 1);
  }
};

template <class Element>
REPLIQ_HOST_DEVICE void compare_eight(const DeltaArgs& args, std::size_t thread) {
  struct alignas(sizeof(Element) == 1 ? 8 : 16) Eight {
    Element at[8];  // NOLINT(modernize-avoid-c-arrays)
  };
  unsigned mask = 0;
  if (8 * thread + 8 <= args.shape.elements) {
    const Eight now = reinterpret_cast<const Eight*>(args.values)[thread];
    const Eight old = reinterpret_cast<const Eight*>(args.base)[thread];
    for (unsigned i = 0; i < 8; ++i) {
      if (now.at[i] != old.at[i]) mask |= 1U << i;
    }
  } else {
    const auto* now = reinterpret_cast<const Element*>(args.values);
    const auto* old = reinterpret_cast<const Element*>(args.base);
    for (std::size_t i = 8 * thread; i < args.shape.elements; ++i) {
      mask |= (now[i] != old[i] ? 1U : 0U) << i % 8;
    }
  }
  reinterpret_cast<std::uint8_t*>(args.masks)[thread] = static_cast<std::uint8_t>(mask);
}

REPLIQ_HOST_DEVICE inline unsigned bits_set(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

REPLIQ_HOST_DEVICE inline void emit_tile(const DeltaArgs& args, std::size_t tile) {
  const std::size_t width = args.shape.width;
  const auto code = static_cast<std::uint8_t>(args.delta[tile]);
  const std::byte* values = args.values + tile * tile_elements * width;
  std::byte* body = args.delta + args.offsets[tile];
  if (code == whole_tile) return copy_few(body, values, args.shape.body_bytes(tile, code));
  for (std::size_t word = 0, written = 0; written < code; ++word) {
    for (std::uint32_t bits = args.masks[8 * tile + word]; bits != 0; bits &= bits - 1, ++written) {
      const std::size_t position = 32 * word + bits_set(~bits & (bits - 1));
      body[written] = static_cast<std::byte>(position);
      copy_few(body + code + written * width, values + position * width, width);
    }
  }
}

REPLIQ_HOST_DEVICE inline void delta_thread(const DeltaArgs& args, std::size_t thread) {
  if (thread >= args.threads()) return;
  switch (args.pass) {
    case DeltaArgs::Pass::compare:
      if (args.shape.width == 1) return compare_eight<std::uint8_t>(args, thread);
      if (args.shape.width == 2) return compare_eight<std::uint16_t>(args, thread);
      if (args.shape.width == 4) return compare_eight<std::uint32_t>(args, thread);
      return compare_eight<std::uint64_t>(args, thread);
    case DeltaArgs::Pass::count: {
      std::size_t changed = 0;
      for (std::size_t word = 0; word < 8; ++word)
        changed += bits_set(args.masks[8 * thread + word]);
      args.delta[thread] = static_cast<std::byte>(args.shape.code(thread, changed));
      return;
    }
    case DeltaArgs::Pass::emit:
      return emit_tile(args, thread);
    case DeltaArgs::Pass::patch:
      return patch_tile(args.values, args.shape, thread,
                        static_cast<std::uint8_t>(args.delta[thread]),
                        args.delta + args.offsets[thread]);
  }
}

}  // namespace repliq::detail
