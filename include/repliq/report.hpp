#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace repliq {

/// What a collective call replicated. Every rank gets the same report.
///
/// In a lazy store, `broadcast` and `load` count what they committed, though none of it has moved
/// yet; `sync()` counts nothing; and `sync(names)` counts the arrays that some device lacked.
struct SyncReport {
  std::uint64_t version = 0;
  /// Arrays that are new, changed or renamed.
  std::size_t arrays = 0;
  /// The size of their new values. Tied names each count.
  std::size_t bytes = 0;
  /// If bytes moved, the transports of the job's broadcasts, such as "shared memory", "MPI",
  /// "pinned staging", "NCCL" and "peer copy". Counters shows which ones lazy fetches took.
  std::vector<std::string> transports;
};

/// What a store has lost with ranks of its job.
struct StoreLoss {
  std::string store;
  /// If so, versions that no survivor has heard of may be lost too.
  bool writer_was_lost = false;
  /// The newest version that a survivor knew of, and the one whose arrays the store has now. That
  /// is 0 if no version was whole. The store then keeps the newest, whose lost arrays cannot be
  /// read.
  std::uint64_t newest_version = 0;
  std::uint64_t restored_version = 0;
};

/// The outcome of Context::regroup.
struct Regrouping {
  /// The ranks that need the job's state. It is the same on every rank, and never has them all.
  std::vector<int> newcomers{};
  std::vector<StoreLoss> stores{};
};

/// The outcome of comparing all replicas. Every rank gets the same report.
struct VerifyReport {
  /// In place of a device, for the copy that a rank with GPUs has in host memory.
  static constexpr int host_memory = -1;

  struct Mismatch {
    std::string name;
    int rank = 0;
    int device = 0;
    bool repaired = false;

    friend bool operator==(const Mismatch&, const Mismatch&) = default;
  };

  std::uint64_t version = 0;
  /// Covers the names, dtypes, shapes and bytes.
  std::uint64_t digest = 0;
  /// The number of devices in the job.
  std::size_t replicas = 0;
  /// Replicas that differ from what was committed, in a lazy store. Otherwise, those that differ
  /// from most copies of their array or, in a tie, from its writer's.
  std::vector<Mismatch> mismatches;
};

/// Told now and then, on the calling thread, how many bytes are done.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

}  // namespace repliq
