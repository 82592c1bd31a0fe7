#pragma once

#include <string>
#include <vector>

#include <repliq/options.hpp>
#include <repliq/store.hpp>

#include "cli/doctor/problems.hpp"
#include "cli/doctor/survey.hpp"

namespace repliq::cli {

/// A short transfer from rank 0 to every device, with options that force it one way.
struct Trial {
  std::string name;
  Options options;
  Sync mode;
  /// For when it fails.
  std::string fix;
};

struct TrialResult {
  std::string name;
  std::vector<std::string> transports;
  std::size_t bytes;
  double seconds;
};

/// Those that this job can run. `options` are the user's.
std::vector<Trial> plan_trials(const Options& options, const std::vector<Survey>& job);

/// Collective. Every rank throws if any got other bytes than were sent.
TrialResult run_trial(const Trial& trial);

}  // namespace repliq::cli
