#include "cli/doctor/survey.hpp"

#include <array>
#include <climits>
#include <filesystem>
#include <fstream>

#include <fmt/core.h>
#include <glob.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cli/job.hpp"
#include "core/wire.hpp"
#include "group/nccl_version.hpp"

namespace repliq::cli {
namespace {

using detail::Message;
using detail::MessageReader;
using detail::MessageWriter;

std::size_t soft_limit(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ? unlimited
                                                                             : limit.rlim_cur;
}

bool has_capability(int capability) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  // The kernel heeds it only in the first user namespace, whose map covers every id.
  std::size_t inside = 0;
  std::size_t outside = 0;
  std::size_t count = 0;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
  return count == UINT32_MAX && syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[CAP_TO_INDEX(capability)].effective & CAP_TO_MASK(capability)) != 0;
}

std::size_t count_paths(const char* pattern) {
  glob_t found{};
  glob(pattern, GLOB_NOSORT, nullptr, &found);  // NOLINT(concurrency-mt-unsafe): it has no tilde.
  const std::size_t count = found.gl_pathc;
  globfree(&found);
  return count;
}

std::vector<int> allowed_cores() {
  std::array<cpu_set_t, 8> mask{};
  sched_getaffinity(0, sizeof mask, mask.data());
  std::vector<int> cores;
  for (int core = 0; core < static_cast<int>(mask.size()) * CPU_SETSIZE; ++core) {
    if (CPU_ISSET_S(core, sizeof mask, mask.data())) cores.push_back(core);
  }
  return cores;
}

Survey survey_rank(const Context& context) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> library{"no MPI"};
  int length = 0;
  int thread_level = MPI_THREAD_MULTIPLE;
  if (mpi_is_running()) {
    MPI_Get_library_version(library.data(), &length);
    MPI_Query_thread(&thread_level);
  }
  const std::string_view mpi = library.data();
  std::error_code absent;
  const std::size_t free_shm = std::filesystem::space("/dev/shm", absent).available;

  Survey survey;
  survey.host = host.data();
  survey.mpi_version = mpi.substr(0, mpi.find_first_of(",\n"));
  survey.numbers = {.node = context.node(),
                    .thread_level = thread_level,
                    .nccl_version = detail::nccl_version(),
                    .machine_cores = static_cast<std::size_t>(sysconf(_SC_NPROCESSORS_ONLN)),
                    .free_shm_bytes = absent ? 0 : free_shm,
                    .memlock_bytes = soft_limit(RLIMIT_MEMLOCK),
                    .open_files = soft_limit(RLIMIT_NOFILE),
                    .may_lock_any = has_capability(CAP_IPC_LOCK) ? 1U : 0U,
                    .rdma_adapters = count_paths("/sys/class/infiniband/*"),
                    .rdma_files = count_paths("/dev/infiniband/uverbs*"),
                    .gpu_files = count_paths("/dev/nvidia[0-9]*")};
  survey.cores = allowed_cores();
  survey.cuda = detail::survey_gpus();
  for (const Device device : context.devices()) {
    if (!device.is_host()) survey.ordinals.push_back(device.ordinal());
  }
  return survey;
}

Message encode(const Survey& survey) {
  MessageWriter writer;
  writer.put_text(survey.host).put_text(survey.mpi_version).put(survey.numbers);
  writer.put_list(survey.cores).put_list(survey.ordinals);
  writer.put(survey.cuda.runtime_version).put(survey.cuda.driver_version);
  writer.put_text(survey.cuda.absence).put(survey.cuda.gpus.size());
  for (const auto& [name, uuid, memory_bytes, peers] : survey.cuda.gpus)
    writer.put_text(name).put_text(uuid).put(memory_bytes).put_list(peers);
  for (const std::string& warning : survey.warnings) writer.put_text(warning);
  return writer.take();
}

Survey decode(MessageReader reader) {
  const auto text = [&] { return std::string(reader.get_text()); };
  Survey survey;
  survey.host = text();
  survey.mpi_version = text();
  survey.numbers = reader.get<Survey::Numbers>();
  survey.cores = reader.get_list<int>();
  survey.ordinals = reader.get_list<int>();
  survey.cuda = {reader.get<int>(), reader.get<int>(), {}, text()};
  for (auto count = reader.get<std::size_t>(); count > 0; --count)
    survey.cuda.gpus.push_back({text(), text(), reader.get<std::size_t>(), reader.get_list<int>()});
  while (!reader.done()) survey.warnings.push_back(text());
  return survey;
}

}  // namespace

Context join_job(const Options& options) {
  const char* rendezvous = std::getenv("REPLIQ_RENDEZVOUS");  // NOLINT(concurrency-mt-unsafe)
  return rendezvous != nullptr && *rendezvous != '\0' ? Context(options)
                                                      : Context(MPI_COMM_WORLD, options);
}

std::vector<Survey> survey_job(Context& context, std::vector<std::string> warnings) {
  Survey own = survey_rank(context);
  own.warnings = std::move(warnings);
  std::vector<Survey> surveys;
  for (const Message& message : context.all_gather(encode(own)))
    surveys.push_back(decode(MessageReader(message)));
  return surveys;
}

std::string nccl_version_text(std::int64_t version) {
  if (version == 0) return "none";
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::string_view thread_level_text(std::int64_t level) {
  if (level == MPI_THREAD_MULTIPLE) return "multiple";
  if (level == MPI_THREAD_SERIALIZED) return "serialized";
  return level == MPI_THREAD_FUNNELED ? "funneled" : "single";
}

}  // namespace repliq::cli
