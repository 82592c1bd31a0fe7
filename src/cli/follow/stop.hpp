#pragma once

#include <chrono>
#include <string_view>

#include <repliq/error.hpp>

#include "cli/commands.hpp"

// What the commands that run until they are told to stop have in common.
namespace repliq::cli {

/// From now on SIGTERM and SIGINT only make should_stop true.
void catch_stop_signals();
bool should_stop();
/// Says whether the time has passed without such a signal.
bool rest(std::chrono::milliseconds time);

void print_warning(std::string_view message);
/// Prints the error, and returns the status for it.
ExitStatus fail_alone(const std::exception& error);

}  // namespace repliq::cli
