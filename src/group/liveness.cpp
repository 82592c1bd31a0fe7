#include "group/liveness.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "group/notices.hpp"

namespace repliq::detail {

void LivenessMonitor::step() noexcept {
  constexpr Clock::duration period = std::chrono::milliseconds(20);
  const Clock::duration elapsed = Clock::now() - last_step_;
  if (elapsed < period) return;
  last_step_ += elapsed;
  try {
    listen();
    // A pause of this process's own says nothing about the others.
    if (!group_.failed()) count_silence(std::min(elapsed, 10 * period));
  } catch (const std::exception& error) {
    group_.fail_later(ErrorCode::transport, error.what());
  }
  report_failure();
}

void LivenessMonitor::listen() {
  // Asked first, so that a peer which said why it left is heard before it is missed.
  const std::optional<std::string> loss = group_.describe_loss();
  notices_.advance();
  while (const std::optional<Mailbox::Received> message = notices_.take()) {
    const Notice notice = Notice::read(MessageReader(message->text));
    if (notice.kind == Notice::Kind::roll_call) {
      notices_.send(message->from, Notice{Notice::Kind::present}.write());
    } else if (notice.kind == Notice::Kind::present) {
      if (auto answered = questions_.extract(message->from))
        answered.mapped().deadline.note_progress();
    } else if (!group_.failed()) {
      group_.failed_elsewhere_ = true;
      group_.fail_later(notice.code, notice.text);
    }
  }
  if (loss) group_.fail_later(ErrorCode::transport, *loss);
}

void LivenessMonitor::count_silence(Clock::duration elapsed) {
  for (auto& [rank, question] : questions_) {
    const auto error =
        question.deadline.check(question.silence += elapsed, group_.limits(), [&, rank = rank] {
          return "a new version: no answer from its writer, " + group_.name_with_host(rank);
        });
    if (error) group_.fail_later(ErrorCode::timeout, *error);
  }
  // Seldom, as every reader of a job may be asking one writer.
  if (std::chrono::duration_cast<std::chrono::milliseconds>(last_step_ - last_question_) <
      group_.timeout() / 8)
    return;
  const int rank = wanted_.exchange(nobody);
  if (rank != nobody &&
      questions_.emplace(rank, Question{{group_.log(), group_.rank(), "a reader"}}).second) {
    last_question_ = last_step_;
    notices_.send(rank, Notice{Notice::Kind::roll_call}.write());
  }
}

void LivenessMonitor::report_failure() noexcept try {
  if (!group_.failed() || group_.failed_elsewhere_ || group_.tenure_ != nullptr ||
      group_.endpoint().is_finalized() || std::exchange(reported_, true))
    return;
  report_to_others(notices_, group_.fail_later(ErrorCode::other, {}));
} catch (const std::exception&) {
  // They will find out at their own deadlines.
}

}  // namespace repliq::detail
