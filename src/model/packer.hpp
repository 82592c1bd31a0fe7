#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <deque>
#include <memory>
#include <string_view>
#include <vector>

#include "core/units.hpp"
#include "memory/staging.hpp"
#include "model/local_state.hpp"
#include "model/pack.hpp"

namespace repliq::detail {

/// Arrays below this size share packs. A Compactor moves those that outlive their neighbours.
inline constexpr std::size_t small_array_bytes = 32 * kib;
inline constexpr std::size_t shared_pack_bytes = 512 * kib;

/// As aligned as a block of its own, unless the array is smaller than that. 16 suits any load.
constexpr std::size_t alignment_for(std::size_t bytes) {
  return std::clamp<std::size_t>(std::bit_floor(bytes), 16, block_alignment);
}

/// How the packs of one store are made on one rank.
struct Packing {
  std::uint64_t store;
  int owner;
  /// Neighbouring packs are kept together in memory up to this size, to travel as one.
  std::size_t longest_extent;
  /// A lazy store takes each value's digest as it comes in, and leaves it on one device.
  bool is_lazy;
};

/// Where the bytes of a reserved value will come from.
struct Reservation {
  /// The device that gets them, or Pack::host_home.
  int home;
  /// A SourceReader will read them at `position` of this. Without one, a push brings them.
  const Origin* origin = nullptr;
  std::uint64_t position = 0;
};

/// Lays new values out in packs, on one device or in host memory. An Intake copies them in. It
/// keeps the packs, and so the revisions that it returns.
class Packer {
 public:
  Packer(LocalState& local, const Packing& packing) : local_(local), packing_(packing) {}
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;

  /// Finds a place for a value whose bytes come later.
  const Revision& reserve(std::string_view name, DType dtype, const Shape& shape,
                          const Reservation& reservation);

  /// Gives every pack so far its memory and its ready event, and returns them all.
  const Packs& seal();
  const Packs& packs() const noexcept { return packs_; }
  LocalState& local() const noexcept { return local_; }
  const Packing& packing() const noexcept { return packing_; }

 private:
  friend class Intake;

  /// Memory for the next packs, and how much those before them took.
  struct Slab {
    Block free{};
    std::size_t carved_bytes = 0;
  };

  /// The packs that one queue writes, so that one event can say when they are ready.
  struct Line {
    /// None for reserved values.
    std::optional<Queue> queue;
    int home;
    std::unique_ptr<Uploader> uploader{};
    std::shared_ptr<Pack> open{};
    Packs closed{};
    std::size_t closed_bytes = 0;
    Slab for_small{};
    Slab for_large{};
  };

  Line& line_for(const std::optional<Queue>& queue, int home);
  const Revision& place(Line& line, std::string_view name, DType dtype, const Shape& shape,
                        std::size_t bytes);
  std::shared_ptr<Pack> new_pack(Line& line, std::size_t bytes, DType dtype);
  Block carve(Line& line, const Pack& pack);
  void close(Line& line, std::shared_ptr<Pack> pack);
  void mark_written(Line& line);
  void allocate_reserved(Line& line);

  LocalState& local_;
  Packing packing_;
  std::deque<Line> lines_;
  Packs packs_;
};

}  // namespace repliq::detail
