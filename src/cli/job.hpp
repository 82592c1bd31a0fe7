#pragma once

#include <string_view>

#include "cli/commands.hpp"

// A job of many ranks should say each thing once.
namespace repliq::cli {

bool mpi_is_running();

/// Whether this process prints what all have to say: it is rank 0 of an MPI job, or in none. Ranks
/// that meet over TCP may each have a log of their own.
bool speaks_for_job();

/// For an error that every rank has. Prints it once, and holds the other ranks until then, since
/// mpirun kills the job when the first of them exits.
ExitStatus fail_together(std::string_view message, ExitStatus status);

/// For an error after which the other ranks cannot be waited for. Ends the job.
[[noreturn]] void abort_job(std::string_view message);

/// Where MPI has not been started: gives every rank the status of the one that speaks.
ExitStatus end_as_speaker(ExitStatus status);

}  // namespace repliq::cli
