#include "comm/vigil.hpp"

#include <algorithm>
#include <utility>

#include "comm/mpi_library.hpp"
#include "core/fail.hpp"

namespace repliq::detail {

void Vigil::step() noexcept {
  constexpr Clock::duration period = std::chrono::milliseconds(20);
  const Clock::duration elapsed = Clock::now() - last_step_;
  if (elapsed < period) return;
  last_step_ += elapsed;
  try {
    listen();
    // A pause of this process's own says nothing about the others.
    if (!job_.failed()) count_silence(std::min(elapsed, 10 * period));
  } catch (const std::exception& error) {
    job_.fail_later(ErrorCode::transport, error.what());
  }
  report_failure();
}

void Vigil::listen() {
  while (const std::optional<Notice> notice = notices_.poll()) {
    if (notice->kind == Notice::Kind::roll_call) {
      notices_.send({.kind = Notice::Kind::present}, notice->sender);
    } else if (notice->kind == Notice::Kind::present) {
      silence_.erase(notice->sender);
    } else if (!job_.failed()) {
      job_.failed_elsewhere_ = true;
      job_.fail_later(notice->code, notice->text);
    }
  }
}

void Vigil::count_silence(Clock::duration elapsed) {
  const Channel& channel = job_.channel();
  for (auto& [rank, time] : silence_) {
    if ((time += elapsed) < job_.timeout()) continue;
    job_.fail_later(
        ErrorCode::timeout,
        fmt::format("the wait for a version timed out after {} s (REPLIQ_TIMEOUT) on "
                    "rank {}: no answer from its writer, rank {} (on {})",
                    in_seconds(job_.timeout()), channel.rank(), rank, channel.host_name(rank)));
  }
  // Seldom, as every reader of a job may be asking one writer.
  if (std::chrono::duration_cast<std::chrono::milliseconds>(last_step_ - last_question_) <
      job_.timeout() / 8)
    return;
  const int rank = wanted_.exchange(nobody);
  if (rank != nobody && silence_.emplace(rank, 0).second) {
    last_question_ = last_step_;
    notices_.send({.kind = Notice::Kind::roll_call}, rank);
  }
}

void Vigil::report_failure() noexcept try {
  if (!job_.failed() || job_.failed_elsewhere_ || mpi_is_finalized() ||
      std::exchange(reported_, true))
    return;
  notices_.report(job_.fail_later(ErrorCode::other, {}));
} catch (const std::exception&) {
  // They will find out at their own deadlines.
}

}  // namespace repliq::detail
