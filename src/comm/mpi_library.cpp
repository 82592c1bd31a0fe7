#include "comm/mpi_library.hpp"

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "core/fail.hpp"
#include "core/forks.hpp"

namespace repliq::detail {
namespace {

std::atomic<int> unfinished_uses = 0;
/// Whether MPI was started by a process that this one was forked from.
bool mpi_is_inherited = false;

bool mpi_is_initialized() noexcept {
  int initialized = 0;
  MPI_Initialized(&initialized);
  return initialized != 0;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
const ForkHook note_inherited_mpi({.in_child = [] { mpi_is_inherited = mpi_is_initialized(); }});

void finalize_at_exit() {
  if (unfinished_uses == 0 && !mpi_is_inherited && !mpi_is_finalized()) MPI_Finalize();
}

}  // namespace

void check_mpi(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorCode::transport, "{} failed: {}", call, text.data());
}

bool mpi_is_finalized() noexcept {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

MPI_Comm communicator_from_fortran(MPI_Fint handle) {
  if (!mpi_is_initialized())
    reject("the communicator is of another MPI library than repliq was built with");
  if (mpi_is_finalized()) reject("cannot make a context after MPI_Finalize");
  return MPI_Comm_f2c(handle);
}

bool mpi_allows_threads() noexcept {
  int level = 0;
  MPI_Query_thread(&level);
  return level == MPI_THREAD_MULTIPLE;
}

void begin_using_mpi() {
  if (mpi_is_inherited) {
    reject(
        "cannot make a context in a process that was forked after MPI had started; spawn it "
        "instead");
  }
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (mpi_is_finalized()) reject("cannot make a context after MPI_Finalize");
  if (!mpi_is_initialized()) {
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
    if (std::atexit(finalize_at_exit) != 0) throw std::bad_alloc();
  }
  ++unfinished_uses;
}

void end_using_mpi_cleanly() noexcept { --unfinished_uses; }

void skip_mpi_finalize() noexcept { ++unfinished_uses; }

}  // namespace repliq::detail
