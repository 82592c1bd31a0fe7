#pragma once

#include <numeric>

#include "support/job.hpp"

namespace repliq::test {

using Doubles = std::vector<double>;

/// Buckets are small, so that modest arrays cross many of them.
class TrainingTest : public ::testing::Test {
 protected:
  explicit TrainingTest(const Options& options = {.chunk_bytes = 16 * kibibyte,
                                                  .bucket_bytes = 64 * kibibyte})
      : context(options) {
    const int own = static_cast<int>(context.devices().size());
    MPI_Exscan(&own, &first_replica, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (context.rank() == 0) first_replica = 0;
    replicas = static_cast<int>(sum_over_ranks(own));
  }

  /// Its number in the whole job.
  int replica_of(const WorkingCopy& copy) const { return first_replica + copy.device().index(); }
  Device last_device() const { return context.devices().back(); }

  /// One for each device.
  std::vector<Contribution> allocate(const std::vector<ArrayInfo>& arrays) {
    std::vector<Contribution> all;
    for (const Device device : context.devices()) all.push_back({{context, device, arrays}});
    return all;
  }
  Array zeros(DType dtype, const Shape& shape, Device device) {
    Array array = context.memory().allocate(dtype, shape, device, {}, {.zeroed = true});
    read_back(context, array);
    return array;
  }

  /// Both convert, and block.
  void write(const Array& target, const Doubles& values) {
    const Array given = Array::borrow(values).reshape(target.shape());
    const Array converted = context.memory().allocate(target.dtype(), target.shape(), {});
    context.memory().convert(converted, given);
    context.memory().copy(target, converted);
    read_back(context, target);
  }
  void fill(const Array& target, double value) { write(target, Doubles(target.elements(), value)); }
  Doubles read(const Array& array) {
    const Array on_host = context.memory().clone(array, Device{});
    Doubles values(array.elements());
    context.memory().convert(Array::borrow(values.data(), DType::f64, array.shape()), on_host);
    return values;
  }

  Context context;
  int first_replica = 0;
  int replicas = 0;
};

}  // namespace repliq::test
