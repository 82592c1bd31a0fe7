#pragma once

#include <algorithm>
#include <vector>

#include "cli/doctor/problems.hpp"
#include "cli/doctor/trials.hpp"

namespace repliq::cli {

struct DoctorReport {
  /// Every rank has the report, and only that one prints it.
  bool is_rank_0 = true;
  std::vector<Survey> ranks;
  std::vector<TrialResult> transfers;
  std::vector<Problem> problems;

  bool fit() const { return std::ranges::none_of(problems, &Problem::is_error); }
  void print_text() const;
  void print_json() const;
};

}  // namespace repliq::cli
