#pragma once

// Included in every file of the rewritten library that launch/ordering-check.sh builds.

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace ordering {

/// Whether that statement is among those in ORDERING_CUT, a list such as ",3,17,". The first time
/// that one is reached, its number is added to the file ORDERING_LOG.
inline bool is_cut(int statement) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no test sets these.
  enum State : char { unknown, kept, cut };
  static std::array<std::atomic<State>, 1000> states{};
  if (states.at(statement) == unknown) {
    const char* list = std::getenv("ORDERING_CUT");
    const std::string entry = "," + std::to_string(statement) + ",";
    states[statement] =
        list != nullptr && std::string(list).find(entry) != std::string::npos ? cut : kept;
    const char* path = std::getenv("ORDERING_LOG");
    if (std::FILE* log = path != nullptr ? std::fopen(path, "a") : nullptr) {
      static_cast<void>(std::fprintf(log, "%d\n", statement));
      static_cast<void>(std::fclose(log));
    }
  }
  // NOLINTEND(concurrency-mt-unsafe)
  return states[statement] == cut;
}

}  // namespace ordering
