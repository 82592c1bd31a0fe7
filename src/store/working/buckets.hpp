#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "memory/pools.hpp"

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

  DType dtype;
  std::size_t offset;
  std::size_t bytes;
  /// Those that it has some of, in order.
  std::vector<std::size_t> buffers{};
  std::vector<Piece> pieces{};
};

/// The floats of a working copy, cut up in the order in which a backward pass finishes them: from
/// the last array to the first. Only the pieces differ between replicas.
class Buckets {
 public:
  Buckets(const WorkingState& copy, std::size_t bucket_bytes);

  const std::vector<Bucket>& all() const noexcept { return all_; }
  /// At least the size of each.
  std::size_t room() const noexcept { return room_; }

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
  std::size_t room_ = 0;
  Block slot_;
};

}  // namespace repliq::detail
