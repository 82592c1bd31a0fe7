#include "cli/doctor/problems.hpp"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/core.h>

#include "net/launchers.hpp"

namespace repliq::cli {
namespace {

constexpr std::size_t mebibyte = 1 << 20;

/// A rank, in its job.
struct Patient {
  const Survey& own;
  const std::vector<Survey>& job;
  /// The ranks of its node, itself included.
  const std::vector<const Survey*>& node;

  bool job_spans_nodes() const { return node.size() < job.size(); }
};

using Problems = std::vector<Problem>;

void check_software(const Patient& rank, Problems& found) {
  const auto versions = [](const Survey& survey) {
    return fmt::format("{}, CUDA {} and NCCL {}", survey.mpi_version,
                       cuda_version_text(survey.cuda.runtime_version),
                       nccl_version_text(survey.numbers.nccl_version));
  };
  if (versions(rank.own) != versions(rank.job[0])) {
    found.push_back(
        {"versions", true,
         fmt::format("it has {}, and rank 0 has {}", versions(rank.own), versions(rank.job[0])),
         "Use one image, or the same modules, on every host."});
  }
  if (rank.own.numbers.thread_level < MPI_THREAD_MULTIPLE) {
    found.push_back({"thread-level", false,
                     "MPI does not offer MPI_THREAD_MULTIPLE, so lazy stores and start_average "
                     "will be refused",
                     "Use an MPI that was built with support for threads."});
  }
}

void check_cores(const Patient& rank, Problems& found) {
  std::set<int> used;
  for (const Survey* neighbour : rank.node)
    used.insert(neighbour->cores.begin(), neighbour->cores.end());
  if (used.size() < rank.node.size()) {
    found.push_back({"oversubscribed", false,
                     fmt::format("{} ranks take turns on {} cores", rank.node.size(), used.size()),
                     "Run fewer ranks on each host, or give them more cores."});
  } else if (rank.own.cores.size() == 1 && rank.own.numbers.machine_cores > used.size()) {
    found.push_back({"one-core", false,
                     "it is bound to one core, which its copying and progress threads must share",
                     "Launch with repliq-run, mpirun --bind-to none, or srun --cpus-per-task=4."});
  }
}

void check_limits(const Patient& rank, Problems& found) {
  const Survey::Numbers& numbers = rank.own.numbers;
  // Open MPI takes 4 MiB for each rank, and NCCL far more for each GPU that lacks peer access.
  std::size_t wanted_shm = 0;
  for (const Survey* neighbour : rank.node)
    wanted_shm += (4 + 128 * neighbour->ordinals.size()) * mebibyte;
  if (numbers.free_shm_bytes < wanted_shm &&
      (rank.node.size() > 1 || rank.own.ordinals.size() > 1)) {
    found.push_back({"small-shm", false,
                     fmt::format("/dev/shm has less than the {} free that MPI and NCCL may need",
                                 format_size(wanted_shm)),
                     "Start the container with --shm-size=1g or more. In Kubernetes, mount an "
                     "emptyDir with medium Memory there."});
  }
  if (numbers.rdma_files == 0 && rank.job_spans_nodes() &&
      (numbers.rdma_adapters > 0 || !rank.own.ordinals.empty())) {
    found.push_back(
        {"no-rdma", false,
         numbers.rdma_adapters > 0
             ? "it cannot open its machine's RDMA adapters, so hosts talk through sockets"
             : "it has no RDMA adapter, so NCCL talks to other hosts through sockets",
         "If the hosts have InfiniBand, RoCE or EFA, start the container with --device "
         "/dev/infiniband. In Kubernetes, ask for the resource of the RDMA device plugin."});
  }
  if (numbers.memlock_bytes != unlimited && !numbers.may_lock_any && numbers.rdma_adapters > 0 &&
      rank.job_spans_nodes()) {
    found.push_back({"memlock", false,
                     fmt::format("it may lock only {}, which is too little for RDMA",
                                 format_size(numbers.memlock_bytes)),
                     "Run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1. "
                     "In Kubernetes, give the container runtime LimitMEMLOCK=infinity or, as root, "
                     "add the capability IPC_LOCK."});
  }
  // MPI may open a socket to every rank, and repliq's own TCP one for each tag and direction.
  const std::size_t per_rank = rank.own.mpi_version == "no MPI" ? 10 : 2;
  if (const std::size_t wanted = 128 + per_rank * rank.job.size(); numbers.open_files < wanted) {
    found.push_back({"open-files", false,
                     fmt::format("it may open only {} files", numbers.open_files),
                     fmt::format("Run `ulimit -n {}` or more, or start the container with --ulimit "
                                 "nofile.",
                                 wanted)});
  }
}

void check_gpus(const Patient& rank, Problems& found) {
  const detail::GpuSurvey& cuda = rank.own.cuda;
  if (cuda.driver_version > 0 && cuda.driver_version / 1000 < cuda.runtime_version / 1000) {
    found.push_back({"old-driver", false,
                     fmt::format("the driver supports CUDA {}, and repliq was built for {}",
                                 cuda_version_text(cuda.driver_version),
                                 cuda_version_text(cuda.runtime_version)),
                     "Update the driver, or build repliq with an older toolkit."});
  } else if (cuda.gpus.empty() && rank.own.numbers.gpu_files > 0) {
    found.push_back({"hidden-gpus", false,
                     "its machine has GPUs that it cannot use: " + cuda.absence,
                     "Check CUDA_VISIBLE_DEVICES, start the container with --gpus all, and use a "
                     "build with CUDA."});
  }
  const auto has_gpus = [](const Survey& survey) { return !survey.ordinals.empty(); };
  if (!has_gpus(rank.own) && std::ranges::any_of(rank.job, has_gpus)) {
    found.push_back({"mixed-devices", false,
                     "it has no GPU and other ranks do, so NCCL cannot serve",
                     "Give every rank a GPU, or set REPLIQ_DEVICES=host."});
  }

  bool shares = false;
  bool lacks_peer = false;
  for (const int ordinal : rank.own.ordinals) {
    for (const Survey* neighbour : rank.node) {
      for (const int theirs : neighbour->ordinals) {
        const auto seen = std::ranges::find(cuda.gpus, neighbour->cuda.gpus[theirs].uuid,
                                            &detail::GpuSurvey::Gpu::uuid);
        const auto other = static_cast<int>(seen - cuda.gpus.begin());
        shares |= other == ordinal && neighbour != &rank.own;
        lacks_peer |= seen != cuda.gpus.end() && other != ordinal &&
                      std::ranges::count(cuda.gpus[ordinal].peers, other) == 0;
      }
    }
  }
  if (shares) {
    found.push_back({"shared-gpu", false, "it shares a GPU with another rank, so NCCL cannot serve",
                     "Run no more ranks on a host than it has GPUs."});
  }
  if (lacks_peer) {
    found.push_back(
        {"no-peer-access", false,
         "its GPU cannot address another of the node, so copies go through the host",
         "See `nvidia-smi topo -p2p r`. Choose GPUs under one switch, or turn ACS off."});
  }
}

void check_sharing(const Patient& rank, Problems& found) {
  for (const std::string& warning : rank.own.warnings) {
    if (warning.starts_with("cannot share memory")) {
      found.push_back({"no-shared-memory", false, warning,
                       "Run a host's ranks as one user, in one container or network namespace, "
                       "and with no limit on the size of files."});
    } else {
      found.push_back({"no-nccl", false, warning,
                       "Mend that cause. NCCL_DEBUG=INFO shows NCCL's own account."});
    }
  }
}

}  // namespace

Problems find_problems(const std::vector<Survey>& ranks) {
  Problems problems;
  if (const auto launch = detail::find_launch_of_several(); launch && ranks.size() == 1) {
    problems.push_back(
        {"no-mpi-launch", true,
         fmt::format("it was started as one of several ({}), and each is a job of one rank",
                     launch->evidence),
         fmt::format("{}.", launch->remedy)});
  }
  std::map<std::int64_t, std::vector<const Survey*>> nodes;
  for (const Survey& survey : ranks) nodes[survey.numbers.node].push_back(&survey);
  for (int rank = 0; const Survey& survey : ranks) {
    Problems own;
    for (const auto check : {check_software, check_cores, check_limits, check_gpus, check_sharing})
      check({survey, ranks, nodes[survey.numbers.node]}, own);
    for (Problem& problem : own) {
      const auto known = std::ranges::find(problems, problem.text, &Problem::text);
      (known != problems.end() ? *known : problems.emplace_back(std::move(problem)))
          .ranks.push_back(rank);
    }
    ++rank;
  }
  const auto has = [&](std::string_view id) {
    return std::ranges::count(problems, id, &Problem::id) > 0;
  };
  if (has("shared-gpu") || has("mixed-devices"))
    std::erase_if(problems, [](const Problem& problem) { return problem.id == "no-nccl"; });
  return problems;
}

}  // namespace repliq::cli
