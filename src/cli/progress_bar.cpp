#include "cli/progress_bar.hpp"

#include <cstdio>
#include <filesystem>

#include <fmt/core.h>
#include <unistd.h>

#include <repliq/options.hpp>

#include "cli/job.hpp"

namespace repliq::cli {

// mpirun gives a rank a pipe for stderr, and a terminal for stdout whatever its own is. So under
// mpirun, what counts is the stderr of mpirun itself.
static bool user_sees_terminal() {
  if (isatty(STDERR_FILENO) != 0) return true;
  std::error_code error;
  const std::filesystem::path parent = fmt::format("/proc/{}", getppid());
  const std::string launcher = std::filesystem::read_symlink(parent / "exe", error).filename();
  const std::string device = std::filesystem::read_symlink(parent / "fd/2", error);
  const bool is_mpirun = launcher == "orterun" || launcher == "prte" || launcher == "mpirun";
  return is_mpirun && (device.starts_with("/dev/pts/") || device.starts_with("/dev/tty"));
}

ProgressBar::ProgressBar(std::string_view step)
    : step_(step), enabled_(speaks_for_job() && user_sees_terminal()) {}

ProgressBar::~ProgressBar() {
  if (drawn_) static_cast<void>(std::fputs("\r\x1b[K", stderr));
}

void ProgressBar::operator()(std::size_t done, std::size_t total) {
  const auto now = std::chrono::steady_clock::now();
  if (!enabled_ || total == 0 || now < next_draw_) return;
  next_draw_ = now + std::chrono::milliseconds(50);
  drawn_ = true;
  constexpr std::size_t width = 30;
  fmt::print(stderr, "\r{} [{:<{}}] {:3}% of {}\x1b[K", step_,
             std::string(width * done / total, '='), width, 100 * done / total, format_size(total));
}

}  // namespace repliq::cli
