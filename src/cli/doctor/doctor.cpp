#include <thread>

#include <repliq/repliq.hpp>

#include "cli/doctor/report.hpp"
#include "cli/doctor/watchdog.hpp"
#include "cli/job.hpp"

namespace repliq::cli {
namespace {

/// Leaves time for the library's own deadlines, whose messages say more.
constexpr int timeouts_per_step = 3;

/// Collective. Surveys the ranks, and returns the trials that they can run.
std::vector<Trial> examine(const Options& options, DoctorReport& report) {
  const Watchdog watchdog(
      *options.timeout * timeouts_per_step,
      "the ranks could not all reach each other as the job started\n  fix: Check that every rank "
      "runs repliq doctor, and name a network that joins all hosts, as in --mca "
      "btl_tcp_if_include eth0.");
  std::vector<std::string> warnings;
  Options listening = options;
  listening.log_level = LogLevel::warn;
  listening.logger = [&](const LogLine& line) { warnings.emplace_back(line.message); };
  listening.stall_warning = std::chrono::hours(24);
  Context context = join_job(listening);
  report.is_rank_0 = context.rank() == 0;
  report.ranks = survey_job(context, warnings);
  report.problems = find_problems(report.ranks);

  return plan_trials(options, report.ranks);
}

std::vector<Trial> examine_on_any_devices(Options options, DoctorReport& report) try {
  return examine(options, report);
} catch (const AgreedError& error) {
  if (error.code() != ErrorCode::device) throw;
  options.devices = "host";
  std::vector<Trial> trials = examine(options, report);
  report.problems.push_back({"devices", true, error.what(),
                             "Choose among the GPUs that `nvidia-smi -L` lists in this job. In a "
                             "container, pass them in with --gpus all.",
                             error.ranks()});
  return trials;
}

/// Collective. Says whether the ranks can still talk.
bool try_transfers(const std::vector<Trial>& trials, DoctorReport& report) {
  for (const Trial& trial : trials) {
    const std::string subject = fmt::format("the transfer \"{}\"", trial.name);
    const Watchdog watchdog(*trial.options.timeout * timeouts_per_step,
                            fmt::format("{} hangs\n  fix: {}", subject, trial.fix));
    try {
      report.transfers.push_back(run_trial(trial));
    } catch (const Error& error) {
      const bool lacks_memory = error.code() == ErrorCode::out_of_memory;
      report.problems.push_back(
          {"transfer", true, fmt::format("{} failed: {}", subject, error.what()),
           lacks_memory ? "Free some memory, or raise REPLIQ_MEMORY_LIMIT." : trial.fix});
      if (dynamic_cast<const FatalError*>(&error) != nullptr) return false;
    }
  }
  return true;
}

}  // namespace

ExitStatus doctor(const DoctorArguments& arguments) {
  // A trace would overwrite that of the job which is being looked into.
  const Options options{.devices = arguments.devices,
                        .timeout = std::chrono::seconds(arguments.timeout_seconds),
                        .trace = ""};
  DoctorReport report;
  std::vector<Trial> trials;
  try {
    trials = examine_on_any_devices(options, report);
  } catch (const AgreedError& error) {
    const bool bad_usage = error.code() == ErrorCode::invalid_argument;
    return fail_together(error.what(), bad_usage ? exit_bad_usage : exit_failed);
  }

  const bool connected = try_transfers(trials, report);
  if (report.is_rank_0) {
    arguments.json ? report.print_json() : report.print_text();
    static_cast<void>(std::fflush(stdout));
  }
  if (!connected) {
    // The first rank to exit ends the job, so the report gets a head start.
    if (!report.is_rank_0) std::this_thread::sleep_for(*options.timeout + std::chrono::seconds(2));
    abort_job(report.problems.back().text);
  }
  return report.fit() ? exit_done : exit_failed;
}

}  // namespace repliq::cli
