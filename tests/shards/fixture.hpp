#pragma once

#include <random>

#include "lazy/fixture.hpp"

namespace repliq::test {

/// An array in host memory, whose boxes the ranks commit and read.
struct Whole {
  Whole(std::string name, DType dtype, const Shape& shape, std::uint64_t seed)
      : name(std::move(name)),
        dtype(dtype),
        shape(shape),
        bytes(pattern(byte_size(dtype, shape), seed)) {}

  Array view(const Box& box) const {
    Array values = Array::borrow(bytes.data(), dtype, shape);
    for (int dim = 0; dim < std::ssize(shape); ++dim)
      values = values.slice(dim, box.start[dim], box.start[dim] + box.shape[dim]);
    return values;
  }
  Box all() const { return {std::vector<std::int64_t>(shape.size()), shape}; }
  /// The `index`th of `count` chunks along `dim`, of which the last may be short or empty.
  Box chunk(int dim, int index, int count) const {
    std::vector<std::int64_t> start(shape.size());
    std::vector extents(shape.begin(), shape.end());
    const std::int64_t size = (shape[dim] + count - 1) / count;
    start[dim] = std::min(shape[dim], index * size);
    extents[dim] = std::min(size, shape[dim] - start[dim]);
    return {start, extents};
  }
  /// As an optimizer's step does: a few elements change a little.
  void step() {
    for (std::size_t at = 0; at < bytes.size(); at += 404) ++bytes[at];
  }

  std::string name;
  DType dtype;
  Shape shape;
  Bytes bytes;
};

class ShardTest : public LazyTest {
 protected:
  explicit ShardTest(Options options = {.deltas = Deltas::off})
      : LazyTest(with_token(std::move(options))) {}

  static Options with_token(Options options) {
    options.token = "the tests' token";
    return options;
  }
  /// A copy of the box on this rank's device.
  Shard shard(const Whole& whole, const Box& box) {
    return {whole.name, context.memory().clone(whole.view(box), context.device(0)), whole.shape,
            box.start};
  }
  Shard own_rows(const Whole& whole) {
    return shard(whole, whole.chunk(0, context.rank(), context.ranks()));
  }
  static ::testing::AssertionResult has(Context& reader, const Array& values, const Whole& whole,
                                        const Box& box) {
    if (values.dtype() == whole.dtype && values.shape() == box.shape &&
        read_back(reader, values) == read_back(reader, whole.view(box)))
      return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure()
           << "box " << to_string(box) << " of " << whole.name << " differs";
  }
  ::testing::AssertionResult can_read(const Snapshot& snapshot, const Whole& whole,
                                      const Box& box) {
    return has(context, snapshot.get_box(whole.name, box), whole, box);
  }
};

}  // namespace repliq::test
