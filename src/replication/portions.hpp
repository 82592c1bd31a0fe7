#pragma once

#include <memory>
#include <vector>

#include "memory/batch_copy.hpp"
#include "memory/parallel_copy.hpp"
#include "replication/replicator.hpp"

// Reading a box of an array from the packs that have its bytes.
namespace repliq::detail {

/// What one pack gives to a box.
struct Portion {
  /// Where some elements lie in `values`, and in the box.
  struct Window {
    Box source;
    Box target;
  };

  const Revision* values;
  /// Null if the values are exactly the box's.
  std::shared_ptr<const Window> window{};
};
using Portions = std::vector<Portion>;

/// For a box that fits the array, or with null for all of it. Where a large pack would have to
/// travel for only some of its bytes, a slice of it takes its place. They live as long as the
/// array.
Portions portions_of(const Replicator& replicator, const Revision& array, const Box* box);
Revisions values_of(const Portions& portions);

/// The replica from which `device` can copy a pack: one on the same GPU, or else the host's. A
/// kernel cannot count on reaching another GPU's.
std::size_t replica_near(const Pack& pack, const Device& device);

/// Copies portions into arrays on one device, in few launches or on several threads.
class PortionCopy {
 public:
  PortionCopy(const LocalState& local, Device device) : local_(local), device_(device) {}

  /// `target` has the shape of the portion's box, and its dtype or one that it is cast to.
  /// `replica` is filled. `in_turn` is for a target that shares bytes with another.
  void add(const Array& target, const Portion& portion, std::size_t replica, bool in_turn = false);
  /// Takes most of the memory that `run` needs, so that a lack of it shows before anything is
  /// written.
  void prepare();
  void run(Stream stream);

 private:
  /// A copy that no batch can take.
  struct Single {
    Array target;
    Portion portion;
    std::size_t replica;
  };

  const LocalState& local_;
  Device device_;
  ParallelCopy on_host_;
  BatchCopy from_host_{*local_.pools, BatchCopy::Direction::unpack};
  BatchCopy from_gpu_{*local_.pools, BatchCopy::Direction::unpack};
  std::vector<Single> singles_;
};

/// A box's values on `device`, from portions that this rank has somewhere: a view of the replica if
/// that has them in one stretch, and otherwise a new array. `stream` is as for read_revision.
Array read_portions(const LocalState& local, const Portions& portions, DType dtype,
                    const Shape& shape, const Device& device, const Stream* stream);

}  // namespace repliq::detail
