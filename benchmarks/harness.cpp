#include "harness.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include <fmt/core.h>
#include <mpi.h>
#include <rapidjson/writer.h>
#include <unistd.h>

#include "core/text.hpp"

namespace bench {
namespace {

const char* variable(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
}

double milliseconds_of(const std::function<void()>& run) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  run();
  MPI_Barrier(MPI_COMM_WORLD);
  return 1e3 * (MPI_Wtime() - start);
}

}  // namespace

int rank() {
  int value = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &value);
  return value;
}

int ranks() {
  int value = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &value);
  return value;
}

double sum_over_ranks(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return value;
}

void require(bool condition, const std::string& expectation) {
  if (condition) return;
  fmt::print(stderr, "rank {} expected {}\n", rank(), expectation);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

double proc_number(const std::string& path, const std::string& label, int column) {
  std::ifstream file(path);
  std::string word;
  while (file >> word && word != label) {
  }
  double value = 0;
  for (int i = 0; i <= column; ++i) file >> value;
  require(file.good(), fmt::format("{} in {}", label, path));
  return value;
}

double job_megabytes() {
  MPI_Barrier(MPI_COMM_WORLD);
  return sum_over_ranks(proc_number("/proc/self/smaps_rollup", "Pss:", 0)) * 1024 / 1e6;
}

std::filesystem::path temporary_checkpoint() {
  return std::filesystem::temp_directory_path() /
         fmt::format("repliq-bench-{}.safetensors", getpid());
}

double link_bytes_sent() { return proc_number("/proc/net/dev", "eth0:", 8); }

bool check_only() { return variable("BENCH_CHECK_ONLY") != nullptr; }

std::vector<Timing> race(int rounds, const std::function<void()>& prepare,
                         const std::vector<Contender>& contenders) {
  constexpr int warm_up = 2;
  std::vector<std::vector<double>> samples(contenders.size());
  for (int round = 0; round < warm_up + (check_only() ? 1 : rounds); ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      prepare();
      samples[i].push_back(milliseconds_of(contenders[i].run));
      contenders[i].check();
    }
  }
  std::vector<Timing> timings;
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    std::vector<double> warm(samples[i].begin() + warm_up, samples[i].end());
    std::sort(warm.begin(), warm.end());
    timings.push_back({contenders[i].name, warm[warm.size() / 2], samples[i].front()});
  }
  return timings;
}

std::vector<double> nanoseconds_each(std::size_t operations,
                                     const std::vector<Contender>& contenders) {
  std::vector<double> times;
  for (const Timing& timing : race(
           15, [] {}, contenders)) {
    times.push_back(1e6 * timing.median_ms / static_cast<double>(operations));
  }
  return times;
}

void report(const Result& result) {
  if (rank() != 0) return;
  if (check_only()) return fmt::print("{}: checked\n", result.name);
  const double ratio =
      result.more_is_better ? result.ours / result.baseline : result.baseline / result.ours;
  fmt::print("{:<30} {:>9.5g} {:>9.5g} {:<6} {:>6.3g}  {}{}{}\n", result.name, result.ours,
             result.baseline, result.unit, ratio, result.baseline_name,
             result.note.empty() ? "" : "; ", result.note);
  if (const char* path = variable("BENCH_JSON_LINES")) {
    rapidjson::StringBuffer line;
    rapidjson::Writer json(line);
    const auto text = [&](const char* key, const std::string& value) {
      json.Key(key);
      json.String(repliq::detail::as_utf8(value).c_str());
    };
    const auto number = [&](const char* key, double value) {
      json.Key(key);
      json.Double(value);
    };
    json.StartObject();
    text("case", result.name);
    number("ours", result.ours);
    number("baseline", result.baseline);
    text("baseline_name", result.baseline_name);
    text("unit", result.unit);
    number("ratio", ratio);
    json.EndObject();
    std::ofstream(path, std::ios::app) << line.GetString() << '\n';
  }
}

void report(const std::string& name, const std::vector<Timing>& timings) {
  const Timing& ours = timings.front();
  const Timing& best =
      *std::min_element(timings.begin() + 1, timings.end(),
                        [](const Timing& a, const Timing& b) { return a.median_ms < b.median_ms; });
  report({name, ours.median_ms, best.median_ms, best.name, "ms",
          fmt::format("our cold run {:.4g} ms", ours.first_ms)});
}

int run_case(int argc, char** argv, const std::map<std::string, std::function<void()>>& cases,
             int thread_level) {
  MPI_Init_thread(&argc, &argv, thread_level, &thread_level);
  require(argc > 1 && cases.contains(argv[1]), "the name of a case as the first argument");
  try {
    cases.at(argv[1])();
  } catch (const std::exception& error) {
    require(false, fmt::format("no error, but: {}", error.what()));
  }
  MPI_Finalize();
  return 0;
}

}  // namespace bench
