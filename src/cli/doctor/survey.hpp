#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <repliq/context.hpp>

#include "device/gpu_survey.hpp"

namespace repliq::cli {

/// What one rank sees of its machine. A limit that is not set is `unlimited`.
struct Survey {
  std::string host;
  std::string mpi_version;
  struct Numbers {
    std::int64_t node;
    std::int64_t thread_level;
    std::int64_t nccl_version;
    std::size_t machine_cores;
    std::size_t free_shm_bytes;
    std::size_t memlock_bytes;
    std::size_t open_files;
    /// Whether it has CAP_IPC_LOCK, which lifts the limit on locked memory.
    std::size_t may_lock_any;
    /// Entries in /sys/class/infiniband, and of the forms /dev/infiniband/uverbs0 and /dev/nvidia0.
    std::size_t rdma_adapters;
    std::size_t rdma_files;
    std::size_t gpu_files;
  } numbers{};
  /// Those that it may run on.
  std::vector<int> cores;
  detail::GpuSurvey cuda;
  /// The GPU of each of its devices. Empty on the host.
  std::vector<int> ordinals;
  /// What the library logged as it started.
  std::vector<std::string> warnings;
};

/// Collective. The context that a job would get, but also where that would be refused for being
/// alone by accident, which the doctor reports as a problem.
Context join_job(const Options& options);

/// Collective. Returns every rank's.
std::vector<Survey> survey_job(Context& context, std::vector<std::string> warnings);

using detail::cuda_version_text;
/// Such as "2.28.3", or "none".
std::string nccl_version_text(std::int64_t version);
std::string_view thread_level_text(std::int64_t level);

}  // namespace repliq::cli
