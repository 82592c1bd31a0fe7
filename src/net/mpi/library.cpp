#include "net/mpi/library.hpp"

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include <repliq/interop.hpp>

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

std::shared_ptr<void> before_mpi_finalize(std::function<void()> step) {
  // MPI_Finalize deletes the attributes of MPI_COMM_SELF before anything else.
  const auto on_delete = [](MPI_Comm, int, void* attribute, void*) {
    if (const auto& function = *static_cast<std::function<void()>*>(attribute)) function();
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr),
            "MPI_Comm_create_keyval");
  auto attribute = std::make_shared<std::function<void()>>(std::move(step));
  MPI_Comm_set_attr(MPI_COMM_SELF, key, attribute.get());
  return {attribute.get(), [attribute, key](void*) mutable {
            if (mpi_is_finalized()) return;
            *attribute = nullptr;
            MPI_Comm_delete_attr(MPI_COMM_SELF, key);
            MPI_Comm_free_keyval(&key);
          }};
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

}  // namespace repliq::detail

namespace repliq {

MPI_Comm communicator_from_fortran(MPI_Fint handle) {
  if (!detail::mpi_is_initialized())
    detail::reject("the communicator is of another MPI library than repliq was built with");
  if (detail::mpi_is_finalized()) detail::reject("cannot make a context after MPI_Finalize");
  return MPI_Comm_f2c(handle);
}

void skip_mpi_finalize() noexcept { ++detail::unfinished_uses; }

}  // namespace repliq
