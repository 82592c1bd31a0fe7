#include "group/roll_call.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "core/ranges.hpp"
#include "group/notices.hpp"

namespace repliq::detail {

using namespace std::chrono_literals;
using std::chrono::duration_cast;
using std::chrono::milliseconds;

void RollCall::restart() {
  deadline_.note_progress();
  last_sign_of_life_ = Clock::now();
}

void RollCall::note_work() {
  restart();
  last_work_ = last_sign_of_life_;
}

void RollCall::serve() {
  group_.require_sound();
  if (group_.peers_.ranks() == 1) return;
  if (group_.service_is_progress_ && group_.last_service_.load() > last_sign_of_life_) note_work();
  // Asked first, so that a peer which said why it left is heard before it is missed.
  const std::optional<std::string> loss = group_.describe_loss();
  group_.notices_.advance();
  while (const std::optional<Mailbox::Received> message = group_.notices_.take()) {
    const Notice notice = Notice::read(MessageReader(message->text));
    switch (notice.kind) {
      case Notice::Kind::roll_call: {
        const milliseconds idle =
            last_work_ ? duration_cast<milliseconds>(Clock::now() - *last_work_) : -1ms;
        const Notice answer{
            .kind = Notice::Kind::present, .call = notice.call, .idle = idle, .text = owed_()};
        group_.notices_.send(message->from, answer.write());
        break;
      }
      case Notice::Kind::present:
        if (notice.call != call_ || last_answers_.empty()) break;
        last_answers_[message->from] = Clock::now();
        debts_[message->from] = notice.text;
        if (notice.idle >= 0ms) {
          last_sign_of_life_ = std::max(last_sign_of_life_, Clock::now() - notice.idle);
        }
        break;
      case Notice::Kind::alarm:
        alarm_raised_ |= notice.call == call_;
        break;
      case Notice::Kind::fatal:
        throw group_.fail(notice.code, notice.text, false);
    }
  }
  if (loss) throw group_.fail(ErrorCode::transport, *loss);
}

void RollCall::enforce(FunctionRef<std::string()> awaited) {
  const Clock::duration timeout = group_.call_limits_.timeout;
  const Clock::duration stall = group_.call_limits_.stall_warning;
  const Clock::duration between_roll_calls = std::min(timeout / 8, stall / 4);
  if (idle() < between_roll_calls) return;
  const Clock::time_point now = Clock::now();
  // After a pause of this process's own, the others need a chance to answer.
  if (last_answers_.empty() || now - last_roll_call_ > timeout / 2) {
    last_sign_of_life_ = std::max(last_sign_of_life_, now - timeout / 2);
  }
  if (now - last_roll_call_ > std::min(stall, timeout / 2)) first_roll_call_ = now;
  if (now - last_roll_call_ >= between_roll_calls) {
    last_roll_call_ = now;
    last_answers_.resize(group_.peers_.ranks());
    group_.notices_.send_to_others(Notice{.kind = Notice::Kind::roll_call, .call = call_}.write());
  }

  const Clock::duration idle_time = idle();
  const bool timed_out = idle_time >= timeout;
  if (!deadline_.is_due(idle_time, group_.call_limits_)) return;
  if (!timed_out && now - first_roll_call_ < stall / 2) return;

  const std::vector<int> silent =
      silent_for(timed_out ? timeout / 2 : std::min(stall, timeout / 2));
  // The lowest of the ranks that are waiting speaks for them all.
  const bool speaks =
      std::ranges::lower_bound(silent, group_.rank()) - silent.begin() == group_.rank();
  const std::optional<std::string> error = deadline_.check(
      idle_time, group_.call_limits_, [&] { return awaited() + ": " + blame(silent); },
      speaks ? LogLevel::warn : LogLevel::info);
  if (error) throw group_.fail(ErrorCode::timeout, *error);
}

std::vector<int> RollCall::silent_for(Clock::duration time) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < group_.peers_.ranks(); ++rank) {
    if (rank != group_.peers_.rank() && Clock::now() - last_answers_[rank] >= time)
      ranks.push_back(rank);
  }
  return ranks;
}

std::string RollCall::name_with_hosts(const std::vector<int>& ranks) const {
  std::set<std::string> hosts;
  for (const int rank : ranks) hosts.insert(group_.peers_.host_name(rank));
  return fmt::format("{} (on {})", name_ranks(ranks), fmt::join(hosts, ", "));
}

std::string RollCall::blame(const std::vector<int>& silent) const {
  if (!silent.empty()) return "no answer from " + name_with_hosts(silent);
  std::map<int, std::string> debts = debts_;
  debts[group_.peers_.rank()] = owed_();
  std::vector<int> late;
  for (const auto& [rank, debt] : debts) {
    if (!debt.empty()) late.push_back(rank);
  }
  if (late.empty()) return "every rank answers, but nothing moves";
  return fmt::format("it is held up by {}; rank {} {}", name_with_hosts(late), late.front(),
                     debts[late.front()]);
}

}  // namespace repliq::detail
