#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "memory/tile_table.hpp"
#include "working/arithmetic.hpp"

namespace repliq::detail {

class WorkingState;

enum class BucketKind : std::uint8_t {
  numbers,
  /// Every array counts as bytes with no arithmetic, and those count as floats.
  bytes,
  /// The same, and even allocated arrays pass through slots, which a GPU may overwrite at will.
  staged_bytes
};

/// A stretch of the flat layout that is reduced at once. It has one dtype.
struct Bucket {
  /// A part of a lent array, and its place in the bucket.
  struct Piece {
    std::byte* start;
    ByteLayout layout;
    std::size_t offset;
    std::size_t bytes;
  };

  /// That of its numbers, which for complex ones is that of their parts.
  DType dtype;
  std::size_t offset;
  std::size_t bytes;
  /// Those that it has some of, in order, and then those that overlap them.
  std::vector<std::size_t> buffers{};
  std::vector<Piece> pieces{};
  /// Its place in the order of the reduction.
  std::size_t position = 0;
  /// On a GPU, the tiles of its pieces.
  std::span<const BucketTile> tiles{};
};

/// A working copy, cut up in the order in which a backward pass finishes it: the floats from the
/// last array to the first, and then the integers. Only the pieces differ between replicas.
class Buckets {
 public:
  Buckets(const WorkingState& copy, std::size_t bucket_bytes, BucketKind kind);
  ~Buckets();
  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;

  std::span<const Bucket> all() const noexcept { return all_; }
  std::span<const Bucket> floats() const noexcept { return all().first(floats_); }
  std::span<const Bucket> integers() const noexcept { return all().subspan(floats_); }
  /// At least the size of each, and of each as partial sums.
  std::size_t room() const noexcept { return room_; }
  std::size_t room_for_sums() const noexcept { return room_for_sums_; }

  /// Where the bucket lies on the device. For lent arrays that is one of a few slots, in turn.
  std::byte* on_device(const Bucket& bucket) const noexcept {
    return flat_ != nullptr ? flat_ + bucket.offset : slots_.data() + slot_of(bucket) * room_;
  }
  /// The end of the queued work on the last bucket that had the same slot.
  Event& last_use_of_slot(const Bucket& bucket) { return last_uses_[slot_of(bucket)]; }

  /// These copy the bucket from the arrays to `slot`, and back. Only a GPU can scale it on the way.
  void load(const Bucket& bucket, std::byte* slot, Queue queue, double scale = 1) const;
  void store(const Bucket& bucket, std::byte* slot, Queue queue, double scale = 1) const;

 private:
  /// One bucket can be flattened, one reduced and one unflattened at a time.
  static constexpr std::size_t most_slots = 3;

  static std::size_t slot_of(const Bucket& bucket) noexcept { return bucket.position % most_slots; }
  void make_table(Pools& pools);
  void copy(const Bucket& bucket, bool to_slot, std::byte* slot, Queue queue, double scale) const;

  std::shared_ptr<Backend> backend_;
  BucketKind kind_;
  std::byte* flat_;
  std::vector<Bucket> all_;
  std::size_t floats_ = 0;
  std::size_t room_ = 0;
  std::size_t room_for_sums_ = 0;
  Block slots_;
  TileTable table_;
  std::array<Event, most_slots> last_uses_;
};

}  // namespace repliq::detail
