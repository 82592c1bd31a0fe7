#include "cli/doctor/trials.hpp"

#include <algorithm>
#include <chrono>

#include <fmt/core.h>

#include <repliq/repliq.hpp>

#include "cli/job.hpp"
#include "cli/lazy.hpp"

namespace repliq::cli {

std::vector<Trial> plan_trials(const Options& options, const std::vector<Survey>& job) {
  const std::size_t ranks = job.size();
  const bool has_gpus =
      std::ranges::any_of(job, [](const Survey& rank) { return !rank.ordinals.empty(); });
  const bool has_threads = std::ranges::all_of(
      job, [](const Survey& rank) { return rank.numbers.thread_level == MPI_THREAD_MULTIPLE; });
  const std::string network_fix =
      !mpi_is_running() ? "Name a network that joins all hosts, as in REPLIQ_INTERFACE=eth0, and "
                          "let all its TCP ports through between them."
                        : "Name a network that joins all hosts, as in --mca btl_tcp_if_include "
                          "eth0. With several "
                          "containers on one host, add --mca btl_vader_single_copy_mechanism none.";
  const std::string gpu_fix =
      "Run again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and `nvidia-smi -q`.";
  Options given = options;
  given.deltas = Deltas::off;
  given.log_level = LogLevel::off;
  Options host = given;
  host.devices = "host";
  Options unshared = host;
  unshared.shared_memory = false;
  Options staged = given;
  staged.nccl = false;

  std::vector<Trial> trials{{"host", host, Sync::immediate, network_fix}};
  if (ranks > 1) trials.push_back({"host, unshared", unshared, Sync::immediate, network_fix});
  if (has_gpus) {
    trials.push_back({"GPU", given, Sync::immediate, gpu_fix});
    trials.push_back({"GPU, without NCCL", staged, Sync::immediate, gpu_fix});
  }
  if (ranks > 1 && has_threads)
    trials.push_back({"lazy fetch", staged, Sync::lazy, has_gpus ? gpu_fix : network_fix});
  return trials;
}

TrialResult run_trial(const Trial& trial) {
  using Clock = std::chrono::steady_clock;
  Context context = join_job(trial.options);
  Store store(context, "trial", {.mode = trial.mode});
  std::vector<std::uint64_t> sent(4 << 20);
  std::vector<std::uint64_t> arrived(sent.size());
  TrialResult result{trial.name, {}, Array::borrow(sent).bytes(), 0};

  // The first two rounds make connections, and fill the caches with two versions' memory.
  bool is_right = true;
  for (std::uint64_t round = 1; round <= 3; ++round) {
    for (std::size_t i = 0; i < sent.size(); ++i) sent[i] = (i + round) * 0x9e3779b97f4a7c15;
    store.sync();
    const Clock::time_point start = Clock::now();
    result.transports = store.broadcast({{"pattern", Array::borrow(sent)}}, 0).transports;
    if (trial.mode == Sync::lazy) fetch_everything(store);
    result.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    for (const Device device : context.devices()) {
      context.memory().copy(Array::borrow(arrived), store.get("pattern", device));
      is_right &= arrived == sent;
    }
  }
  if (trial.mode == Sync::lazy) result.transports = transports_used(context);
  const std::vector<std::string> verdicts = context.all_gather(is_right ? "right" : "wrong");
  if (const auto wrong = std::ranges::find(verdicts, "wrong"); wrong != verdicts.end())
    throw Error(ErrorCode::transport,
                fmt::format("rank {} got the wrong bytes", wrong - verdicts.begin()));
  return result;
}

}  // namespace repliq::cli
