#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "memory/pools.hpp"
#include "working/arithmetic.hpp"

namespace repliq::detail {

class WorkingState;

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
};

/// A working copy, cut up in the order in which a backward pass finishes it: the floats from the
/// last array to the first, and then the integers. Only the pieces differ between replicas.
class Buckets {
 public:
  Buckets(const WorkingState& copy, std::size_t bucket_bytes);

  std::span<const Bucket> all() const noexcept { return all_; }
  std::span<const Bucket> floats() const noexcept { return all().first(floats_); }
  std::span<const Bucket> integers() const noexcept { return all().subspan(floats_); }
  /// At least the size of each, and of each as partial sums.
  std::size_t room() const noexcept { return room_; }
  std::size_t room_for_sums() const noexcept { return room_for_sums_; }

  /// Where the bucket lies on the device. For lent arrays that is a slot that all buckets share.
  std::byte* on_device(const Bucket& bucket) const noexcept {
    return flat_ != nullptr ? flat_ + bucket.offset : slot_.data();
  }
  /// These copy the lent arrays' pieces to `slot`, and back. With no lent array they do nothing.
  void load(const Bucket& bucket, std::byte* slot, Queue queue) const;
  void store(const Bucket& bucket, const std::byte* slot, Queue queue) const;

 private:
  std::shared_ptr<Backend> backend_;
  std::byte* flat_;
  std::vector<Bucket> all_;
  std::size_t floats_ = 0;
  std::size_t room_ = 0;
  std::size_t room_for_sums_ = 0;
  Block slot_;
};

}  // namespace repliq::detail
