#include "cli/lazy.hpp"

#include <array>

#include <repliq/average.hpp>
#include <repliq/error.hpp>

namespace repliq::cli {

void fetch_everything(Store& store) {
  const Snapshot snapshot = store.snapshot();
  std::vector<std::string> names;
  for (ArrayInfo& array : snapshot.list()) names.push_back(std::move(array.name));
  try {
    snapshot.prefetch().wait();
  } catch (const OutOfMemory&) {
    // The sync meets it again, and tells every rank.
  }
  store.sync(names);
}

std::vector<std::string> transports_used(const Context& context) {
  const Counters own = context.counters();
  const auto count = [](const TransportCounters& way) {
    return static_cast<double>(way.transfers);
  };
  constexpr std::array ways{"NCCL", "MPI", "TCP", "shared memory", "exported GPU memory"};
  std::array moved{count(own.nccl), count(own.mpi), count(own.tcp), count(own.shared_memory),
                   count(own.exported_memory)};

  // Through the library, where a wait has a deadline.
  std::vector<Contribution> parts;
  for (const Device device : context.devices())
    parts.push_back(
        {{context, {{"transfers", context.memory().clone(Array::borrow(moved), device)}}}});
  sum(parts);
  context.memory().copy(Array::borrow(moved), parts[0].copy["transfers"]);

  std::vector<std::string> transports;
  for (std::size_t way = 0; way < ways.size(); ++way) {
    if (moved[way] > 0) transports.emplace_back(ways[way]);
  }
  return transports;
}

}  // namespace repliq::cli
