#pragma once

#include <chrono>
#include <cstddef>
#include <string_view>

namespace repliq::cli {

/// A line on stderr that shows how far a step has come, if stderr is a terminal.
class ProgressBar {
 public:
  explicit ProgressBar(std::string_view step);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void operator()(std::size_t done, std::size_t total);

 private:
  std::string_view step_;
  bool enabled_;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace repliq::cli
