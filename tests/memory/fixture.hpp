#pragma once

#include <numeric>

#include "support/job.hpp"

namespace repliq::test {

/// On the first of whichever devices REPLIQ_DEVICES gives.
class MemoryTest : public ::testing::Test {
 protected:
  explicit MemoryTest(const Options& options = {}) : context(options) {}

  template <class T>
  Array on(Device where, const std::vector<T>& values) {
    return memory.clone(Array::borrow(values), where);
  }
  /// 0, 1, 2, ... on the device.
  Array counting(const Shape& shape) {
    Floats values(element_count(shape));
    std::iota(values.begin(), values.end(), 0.F);
    return on(device, values).reshape(shape);
  }
  /// Four bytes of that value in the current workspace, or detached.
  Array scalar(float value, const ArrayOptions& options = {}) {
    Array array = spaces.allocate(DType::f32, {}, options);
    memory.fill(array, value);
    return array;
  }
  template <class T = float>
  std::vector<T> read(const Array& array) {
    return read_back<T>(context, array);
  }
  std::uint64_t requests() const { return allocator.stats().hits + allocator.stats().misses; }

  Context context;
  MemoryManager& memory = context.memory();
  Workspaces& spaces = context.workspaces();
  const Device device = context.device(0);
  const Allocator allocator = memory.allocator(device);
};

}  // namespace repliq::test
