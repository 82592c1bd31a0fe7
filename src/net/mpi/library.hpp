#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include <mpi.h>

namespace repliq::detail {

/// Throws an Error that names `call` unless `status` is MPI_SUCCESS.
void check_mpi(int status, std::string_view call);

bool mpi_is_finalized() noexcept;
/// Whether any thread may call MPI at any time.
bool mpi_allows_threads() noexcept;

/// Runs `step` as MPI_Finalize begins, unless the result has gone by then.
std::shared_ptr<void> before_mpi_finalize(std::function<void()> step);

/// Initializes MPI if nobody has. In that case it is finalized at exit, but only if every
/// use has ended cleanly: MPI_Finalize waits for all ranks, without a deadline.
void begin_using_mpi();
void end_using_mpi_cleanly() noexcept;

}  // namespace repliq::detail
