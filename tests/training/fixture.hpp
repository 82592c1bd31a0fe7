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
  /// With arrays of many dtypes. Every other replica lends them, and one with other strides.
  std::vector<Contribution> assorted_copies() {
    std::vector<Contribution> parts = allocate({{"w", DType::f32, {130'001}},
                                                {"mask", DType::boolean, {7, 11}},
                                                {"none", DType::f32, {0}},
                                                {"steps", DType::i64, {}},
                                                {"halves", DType::f16, {90, 50}},
                                                {"eights", DType::f8_e4m3, {70'000}}});
    for (Contribution& part : parts) {
      if (replica_of(part.copy) % 2 == 1) continue;
      std::vector<NamedArray> lent = part.copy.arrays();
      lent[4].value = zeros(DType::f16, {50, 90}, part.copy.device()).transpose();
      part.copy = WorkingCopy(context, lent);
    }
    return parts;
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
