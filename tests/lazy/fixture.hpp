#pragma once

#include <chrono>
#include <thread>

#include "support/job.hpp"

namespace repliq::test {

using namespace std::chrono_literals;

/// The payload that has come to this rank, or left it by NCCL.
inline std::uint64_t payload(const Context& context) {
  const Counters counters = context.counters();
  return network(counters).bytes_received + both_ways(counters.nccl) +
         counters.shared_memory.bytes_received + counters.exported_memory.bytes_received;
}

/// A store whose writer is rank 0, and whose last rank is a reader unless it is alone.
class LazyTest : public ::testing::Test {
 protected:
  explicit LazyTest(const Options& options = {.deltas = Deltas::off},
                    const StoreOptions& store_options = {.mode = Sync::lazy})
      : context(options), store(context, "test", store_options) {}

  bool is_writer() const { return context.rank() == store.writer(); }
  bool is_last() const { return context.rank() == last_rank(); }
  /// On the writer: sets each of `names` to `values`, as one version.
  void commit(const std::vector<std::string>& names, const Bytes& values) {
    if (!is_writer()) return;
    Transaction change = store.begin();
    for (const std::string& name : names) change.set(name, Array::borrow(values));
    change.commit();
  }
  Bytes read(const Array& array) { return read_back(context, array); }
  std::size_t live_bytes() { return replica_stats(context).live_bytes; }

  Context context;
  Store store;
};

}  // namespace repliq::test
