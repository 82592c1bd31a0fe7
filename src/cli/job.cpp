#include "cli/job.hpp"

#include <cstdio>
#include <cstdlib>

#include <fmt/core.h>
#include <mpi.h>

namespace repliq::cli {
namespace {

/// This process's rank according to its launcher, or null. Asking MPI would mean starting it.
const char* launched_rank() {
  for (const char* variable : {"PMIX_RANK", "PMI_RANK"}) {
    if (const char* rank = std::getenv(variable)) return rank;  // NOLINT(concurrency-mt-unsafe)
  }
  return nullptr;
}

void print_error(std::string_view message) { fmt::print(stderr, "repliq: {}\n", message); }

}  // namespace

bool mpi_is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

bool speaks_for_job() {
  if (!mpi_is_running())
    return launched_rank() == nullptr || launched_rank() == std::string_view("0");
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank == 0;
}

ExitStatus fail_together(std::string_view message, ExitStatus status) {
  if (speaks_for_job()) print_error(message);
  // If a context started MPI, the barrier is MPI_Finalize, at exit.
  return mpi_is_running() ? status : end_as_speaker(status);
}

ExitStatus end_as_speaker(ExitStatus status) {
  if (launched_rank() == nullptr) return status;
  int code = status;
  MPI_Init(nullptr, nullptr);
  MPI_Bcast(&code, 1, MPI_INT, 0, MPI_COMM_WORLD);
  MPI_Finalize();
  return static_cast<ExitStatus>(code);
}

void abort_job(std::string_view message) {
  print_error(message);
  if (mpi_is_running()) MPI_Abort(MPI_COMM_WORLD, exit_failed);
  std::_Exit(exit_failed);
}

}  // namespace repliq::cli
