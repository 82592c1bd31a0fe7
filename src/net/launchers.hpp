#pragma once

#include <array>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include <fmt/core.h>

// Inline, as the command uses this too.
namespace repliq::detail {

/// It is 0 if the variable is not set.
inline long number_in(const char* variable) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): we never set any.
  return text != nullptr ? std::strtol(text, nullptr, 10) : 0;
}

/// Says so if this process's launcher would end the job's other processes when one of them dies.
inline std::optional<std::string> find_launcher_that_ends_all() {
  if (number_in("OMPI_COMM_WORLD_SIZE") > 1 && number_in("OMPI_MCA_orte_enable_recovery") == 0)
    return "mpirun ends all ranks when one dies";
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (std::getenv("TORCHELASTIC_RUN_ID") != nullptr && number_in("WORLD_SIZE") > 1)
    return "torchrun ends or restarts all its workers when one dies";
  if (number_in("SLURM_KILL_BAD_EXIT") > 0 && number_in("SLURM_STEP_NUM_TASKS") > 1)
    return "with SLURM_KILL_BAD_EXIT, srun ends all tasks when one dies";
  return std::nullopt;
}

/// A sign that some launcher started this process as one of several.
struct LaunchOfSeveral {
  /// Such as "WORLD_SIZE is 8".
  std::string evidence;
  /// How to start the job so that its processes find each other.
  std::string_view remedy;
};

inline std::optional<LaunchOfSeveral> find_launch_of_several() {
  constexpr std::string_view use_mpirun = "Start the job with mpirun or repliq-run";
  constexpr std::string_view use_pmix = "Launch with srun --mpi=pmix";
  constexpr std::string_view use_same_mpi =
      "Use the mpirun of the MPI library that repliq was built with";
  struct Sign {
    const char* variable;
    /// Its value for a process that is on its own: 1 for a size, and 0 for a rank.
    long when_alone;
    std::string_view remedy;
  };
  // SLURM_NTASKS is no sign, since a batch script's one process has it too.
  constexpr std::array<Sign, 17> signs{{{"WORLD_SIZE", 1, use_mpirun},
                                        {"LOCAL_WORLD_SIZE", 1, use_mpirun},
                                        {"RANK", 0, use_mpirun},
                                        {"LOCAL_RANK", 0, use_mpirun},
                                        {"HOROVOD_SIZE", 1, use_mpirun},
                                        {"JOB_COMPLETION_INDEX", 0, use_mpirun},
                                        {"LWS_GROUP_SIZE", 1, use_mpirun},
                                        {"SLURM_STEP_NUM_TASKS", 1, use_pmix},
                                        {"SLURM_PROCID", 0, use_pmix},
                                        {"OMPI_COMM_WORLD_SIZE", 1, use_same_mpi},
                                        {"MV2_COMM_WORLD_SIZE", 1, use_same_mpi},
                                        {"PMI_SIZE", 1, use_same_mpi},
                                        {"PMI_RANK", 0, use_same_mpi},
                                        {"PMIX_RANK", 0, use_same_mpi},
                                        {"PALS_RANKID", 0, use_same_mpi},
                                        {"FLUX_JOB_SIZE", 1, use_same_mpi},
                                        {"JSM_NAMESPACE_SIZE", 1, use_same_mpi}}};
  // Under Slurm, mpirun starts its daemons as a step, whose variables its ranks inherit.
  const bool by_mpirun = number_in("OMPI_COMM_WORLD_SIZE") > 0;
  for (const auto& [variable, when_alone, remedy] : signs) {
    if (number_in(variable) <= when_alone || (by_mpirun && remedy == use_pmix)) continue;
    return LaunchOfSeveral{fmt::format("{} is {}", variable, number_in(variable)), remedy};
  }
  return std::nullopt;
}

}  // namespace repliq::detail
