#include "cli/fetch.hpp"

#include <array>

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
  std::array moved{own.nccl.transfers, own.mpi.transfers, own.shared_memory.transfers,
                   own.exported_memory.transfers};
  constexpr std::array ways{"NCCL", "MPI", "shared memory", "exported GPU memory"};
  MPI_Allreduce(MPI_IN_PLACE, moved.data(), moved.size(), MPI_UINT64_T, MPI_MAX, MPI_COMM_WORLD);
  std::vector<std::string> transports;
  for (std::size_t way = 0; way < ways.size(); ++way) {
    if (moved[way] > 0) transports.emplace_back(ways[way]);
  }
  return transports;
}

}  // namespace repliq::cli
