#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <mpi.h>

namespace bench {

int rank();
int ranks();
double sum_over_ranks(double value);

/// Ends the job unless `condition` holds on this rank.
void require(bool condition, const std::string& expectation);

/// One way to do a case's work. All ranks run each function.
struct Contender {
  std::string name;
  /// The timed part. The clock stops when the slowest rank has finished it.
  std::function<void()> run;
  std::function<void()> check;
};

struct Timing {
  std::string name;
  double median_ms;
  double first_ms;
};

/// Runs the contenders in turn, calling `prepare` before each run. The first two rounds warm up.
std::vector<Timing> race(int rounds, const std::function<void()>& prepare,
                         const std::vector<Contender>& contenders);

/// The same for contenders that each do `operations` things: the median time of one.
std::vector<double> nanoseconds_each(std::size_t operations,
                                     const std::vector<Contender>& contenders);

struct Result {
  std::string name;
  double ours;
  double baseline;
  std::string baseline_name;
  std::string unit;
  std::string note{};
  bool more_is_better = false;
};

/// Prints a row of the table, and appends a line of JSON to the file in BENCH_JSON_LINES.
void report(const Result& result);
/// Reports the first timing against the fastest of the others.
void report(const std::string& name, const std::vector<Timing>& timings);

/// The number in `column` after `label` in a file of /proc.
double proc_number(const std::string& path, const std::string& label, int column);
/// Collective. The sum of the ranks' proportional set sizes.
double job_megabytes();
/// A path of this process's own.
std::filesystem::path temporary_checkpoint();
/// By this host, where it is a virtual one.
double link_bytes_sent();

/// With BENCH_CHECK_ONLY set, cases are small and print no figures. The tests run them that way.
bool check_only();

/// A main function: runs the case that the first argument names. The lowest thread level
/// spares MPI its locks, which is the baselines' best case.
int run_case(int argc, char** argv, const std::map<std::string, std::function<void()>>& cases,
             int thread_level = MPI_THREAD_SINGLE);

}  // namespace bench
