#pragma once

#include <string>
#include <vector>

#include "cli/doctor/survey.hpp"

namespace repliq::cli {

struct Problem {
  /// A name that scripts can match.
  std::string id;
  /// Whether jobs will fail or run wrongly, as opposed to slowly.
  bool is_error;
  std::string text;
  std::string fix;
  /// Empty if it is the whole job's.
  std::vector<int> ranks{};
};

std::vector<Problem> find_problems(const std::vector<Survey>& ranks);

}  // namespace repliq::cli
