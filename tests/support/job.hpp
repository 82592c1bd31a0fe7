#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <thread>

#include <mpi.h>

#include "support/values.hpp"

// Tests that every rank of an mpirun job runs, on whichever devices REPLIQ_DEVICES gives.
namespace repliq::test {

int world_rank();
int world_size();
inline int last_rank() { return world_size() - 1; }
inline void barrier() { MPI_Barrier(MPI_COMM_WORLD); }
std::uint64_t sum_over_ranks(std::uint64_t value);

/// Whether contexts talk over TCP. The tests themselves use MPI either way.
bool over_tcp();
/// The counters of the endpoint that contexts use.
inline TransportCounters network(const Counters& counters) {
  return over_tcp() ? counters.tcp : counters.mpi;
}

template <class T = std::uint8_t>
std::vector<T> read_back(Context& context, const Array& array, Stream stream = {}) {
  std::vector<T> values(array.bytes() / sizeof(T));
  context.memory().copy(Array::borrow(values.data(), array.dtype(), array.shape()), array, stream);
  return values;
}

/// Whether each of this rank's devices has exactly `expected` under `name`.
::testing::AssertionResult holds(Context& context, const Store& store, std::string_view name,
                                 const Array& expected);
template <class T>
::testing::AssertionResult holds(Context& context, const Store& store, std::string_view name,
                                 const std::vector<T>& expected) {
  return holds(context, store, name, Array::borrow(expected));
}

/// The allocator that this rank's replicas come from.
inline MemoryStats replica_stats(Context& context) {
  return context.device(0).is_host() ? context.memory().host_replica_stats()
                                     : context.memory().stats(context.device(0));
}

/// A folder that all ranks see, for the length of a test. Collective.
class SharedFolder {
 public:
  SharedFolder();
  ~SharedFolder();
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }
  std::vector<std::string> names() const;

 private:
  std::filesystem::path path_;
};

class JobTest : public ::testing::Test {
 protected:
  template <class Expected>
  ::testing::AssertionResult holds(std::string_view name, const Expected& expected) {
    return test::holds(context, store, name, expected);
  }
  template <class T>
  Array on(Device device, const std::vector<T>& values) {
    return context.memory().clone(Array::borrow(values), device);
  }
  Device last_device() const { return context.devices().back(); }
  bool is_writer() const { return context.rank() == store.writer(); }

  Context context;
  Store store{context, "test"};
};

/// For what another thread or process does in its own time.
inline bool eventually(const std::function<bool()>& test) {
  for (int tries = 0; tries < 20'000;
       ++tries, std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (test()) return true;
  }
  return false;
}

}  // namespace repliq::test

#define NEEDS_RANKS(count) \
  if (repliq::test::world_size() < (count)) GTEST_SKIP() << "needs " #count " ranks"
