#include "cli/doctor/report.hpp"

#include <fmt/format.h>

#include "cli/output.hpp"
#include "core/ranges.hpp"

namespace repliq::cli {
namespace {

double gigabytes_per_second(const TrialResult& transfer) {
  return static_cast<double>(transfer.bytes) / transfer.seconds / 1e9;
}

void print_rank(int rank, const Survey& survey) {
  const Survey::Numbers& numbers = survey.numbers;
  fmt::print("rank {} on {} (node {})\n", rank, printable(survey.host), numbers.node);
  if (survey.ordinals.empty()) {
    fmt::print("  device    host{}\n",
               survey.cuda.gpus.empty() ? "; there is no GPU (" + survey.cuda.absence + ")" : "");
  }
  for (const int ordinal : survey.ordinals) {
    const detail::GpuSurvey::Gpu& gpu = survey.cuda.gpus[ordinal];
    fmt::print("  device    cuda:{}, {}, {}, peer access to {}\n", ordinal, gpu.name,
               format_size(gpu.memory_bytes),
               gpu.peers.empty() ? "none" : "cuda:" + detail::as_ranges(gpu.peers, ","));
  }
  fmt::print("  versions  CUDA {} (driver {}), NCCL {}, {} with thread level {}\n",
             cuda_version_text(survey.cuda.runtime_version),
             cuda_version_text(survey.cuda.driver_version), nccl_version_text(numbers.nccl_version),
             survey.mpi_version, thread_level_text(numbers.thread_level));
  fmt::print("  cores     {} (the machine has {})\n", detail::as_ranges(survey.cores, ","),
             numbers.machine_cores);
  fmt::print("  limits    {} free in /dev/shm, memlock {}, {} open files\n",
             format_size(numbers.free_shm_bytes),
             numbers.memlock_bytes == unlimited ? "unlimited" : format_size(numbers.memlock_bytes),
             numbers.open_files);
}

void write_numbers(JsonOutput& json, const std::vector<int>& numbers) {
  json.StartArray();
  for (const int number : numbers) json.Int(number);
  json.EndArray();
}

void write_rank(JsonOutput& json, int rank, const Survey& survey) {
  const Survey::Numbers& numbers = survey.numbers;
  const auto version = [&](std::string_view key, const std::string& text) {
    json.text(key);
    text == "none" ? json.Null() : json.String(text.c_str());
  };
  const auto limit = [&](std::string_view key, std::size_t value) {
    json.text(key);
    value == unlimited ? json.Null() : json.Uint64(value);
  };
  json.StartObject();
  json.text("rank").Int(rank);
  json.text("host").text(survey.host);
  json.text("node").Int64(numbers.node);
  json.text("backend").text(survey.ordinals.empty() ? "host" : "cuda");
  json.text("gpus").StartArray();
  for (const int ordinal : survey.ordinals) {
    const detail::GpuSurvey::Gpu& gpu = survey.cuda.gpus[ordinal];
    json.StartObject();
    json.text("ordinal").Int(ordinal);
    json.text("name").text(gpu.name);
    json.text("uuid").text(gpu.uuid);
    json.text("memory_bytes").Uint64(gpu.memory_bytes);
    write_numbers(json.text("peers"), gpu.peers);
    json.EndObject();
  }
  json.EndArray();
  version("cuda_runtime", cuda_version_text(survey.cuda.runtime_version));
  version("cuda_driver", cuda_version_text(survey.cuda.driver_version));
  version("nccl", nccl_version_text(numbers.nccl_version));
  json.text("mpi").text(survey.mpi_version);
  json.text("thread_level").text(thread_level_text(numbers.thread_level));
  write_numbers(json.text("cores"), survey.cores);
  json.text("free_shm_bytes").Uint64(numbers.free_shm_bytes);
  limit("memlock_bytes", numbers.memlock_bytes);
  limit("open_files", numbers.open_files);
  json.EndObject();
}

}  // namespace

void DoctorReport::print_text() const {
  for (int rank = 0; const Survey& survey : ranks) print_rank(rank++, survey);
  if (!transfers.empty())
    fmt::print("\ntransfers of {} from rank 0, all checked\n", format_size(transfers[0].bytes));
  for (const TrialResult& transfer : transfers) {
    fmt::print("  {:<18} {:7.2f} GB/s  {}\n", transfer.name, gigabytes_per_second(transfer),
               transfer.transports.empty() ? "a local copy"
                                           : fmt::to_string(fmt::join(transfer.transports, " + ")));
  }
  for (const Problem& problem : problems) {
    const std::string place =
        problem.ranks.empty() ? "" : " on " + detail::name_ranks(problem.ranks);
    fmt::print("\n{}{}: {}\n  fix: {}\n", problem.is_error ? "error" : "warning", place,
               problem.text, problem.fix);
  }
  fmt::print("\n{}\n", !fit() ? "not fit to run"
                       : problems.empty()
                           ? "fit to run"
                           : "fit to run, with " + count_of(problems.size(), "warning"));
}

void DoctorReport::print_json() const {
  JsonOutput json;
  json.text("fit").Bool(fit());
  json.text("ranks").StartArray();
  for (int rank = 0; const Survey& survey : ranks) write_rank(json, rank++, survey);
  json.EndArray();
  json.text("transfers").StartArray();
  for (const TrialResult& transfer : transfers) {
    json.StartObject();
    json.text("name").text(transfer.name);
    json.text("transports").StartArray();
    for (const std::string& transport : transfer.transports) json.text(transport);
    json.EndArray();
    json.text("bytes").Uint64(transfer.bytes);
    json.text("gigabytes_per_second").Double(gigabytes_per_second(transfer));
    json.EndObject();
  }
  json.EndArray();
  json.text("problems").StartArray();
  for (const Problem& problem : problems) {
    json.StartObject();
    json.text("id").text(problem.id);
    json.text("severity").text(problem.is_error ? "error" : "warning");
    write_numbers(json.text("ranks"), problem.ranks);
    json.text("problem").text(problem.text);
    json.text("fix").text(problem.fix);
    json.EndObject();
  }
  json.EndArray();
  json.print();
}

}  // namespace repliq::cli
