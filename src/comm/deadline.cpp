#include "comm/deadline.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "core/ranges.hpp"

namespace repliq::detail {

using namespace std::chrono_literals;
using std::chrono::duration_cast;
using std::chrono::milliseconds;

void Deadline::restart() {
  if (last_warning_ > 0s) {
    job_.log_.write(warning_level_, fmt::format("{} went on after {:.1f} s", description_,
                                                in_seconds(Clock::now() - stall_start_)));
    last_warning_ = {};
  }
  last_sign_of_life_ = Clock::now();
}

void Deadline::note_work() {
  restart();
  last_work_ = last_sign_of_life_;
}

void Deadline::serve() {
  job_.require_sound();
  if (job_.channel_.ranks() == 1) return;
  if (job_.service_is_progress_ && job_.last_service_.load() > last_sign_of_life_) note_work();
  while (const std::optional<Notice> notice = job_.notices_.poll()) {
    switch (notice->kind) {
      case Notice::Kind::roll_call: {
        const milliseconds idle =
            last_work_ ? duration_cast<milliseconds>(Clock::now() - *last_work_) : -1ms;
        job_.notices_.send(
            {.kind = Notice::Kind::present, .call = notice->call, .idle = idle, .text = owed_()},
            notice->sender);
        break;
      }
      case Notice::Kind::present:
        if (notice->call != call_ || last_answers_.empty()) break;
        last_answers_[notice->sender] = Clock::now();
        debts_[notice->sender] = notice->text;
        if (notice->idle >= 0ms) {
          last_sign_of_life_ = std::max(last_sign_of_life_, Clock::now() - notice->idle);
        }
        break;
      case Notice::Kind::alarm:
        alarm_raised_ |= notice->call == call_;
        break;
      case Notice::Kind::fatal:
        throw job_.fail(notice->code, notice->text, false);
    }
  }
}

void Deadline::enforce(FunctionRef<std::string()> awaited) {
  const Clock::duration timeout = job_.timeout_;
  const Clock::duration stall = job_.stall_warning_;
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
    last_answers_.resize(job_.channel_.ranks());
    job_.notices_.send_to_others({.kind = Notice::Kind::roll_call, .call = call_});
  }

  const int rank = job_.channel_.rank();
  if (idle() >= timeout) {
    throw job_.fail(
        ErrorCode::timeout,
        fmt::format("{} timed out after {} s (REPLIQ_TIMEOUT) while rank {} was waiting for {}: {}",
                    description_, in_seconds(timeout), rank, awaited(),
                    blame(silent_for(timeout / 2))));
  }
  if (idle() < std::max(stall, 2 * last_warning_) || now - first_roll_call_ < stall / 2) return;
  if (last_warning_ == 0s) stall_start_ = last_sign_of_life_;
  last_warning_ = idle();
  const std::vector<int> silent = silent_for(std::min(stall, timeout / 2));
  // The lowest of the ranks that are waiting speaks for them all.
  const bool speaks = std::ranges::lower_bound(silent, rank) - silent.begin() == rank;
  warning_level_ = speaks ? LogLevel::warn : LogLevel::info;
  job_.log_.write(warning_level_,
                  fmt::format("{} has waited {:.1f} s for {}: {}; it fails at {} s", description_,
                              in_seconds(idle()), awaited(), blame(silent), in_seconds(timeout)));
}

std::vector<int> Deadline::silent_for(Clock::duration time) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < job_.channel_.ranks(); ++rank) {
    if (rank != job_.channel_.rank() && Clock::now() - last_answers_[rank] >= time)
      ranks.push_back(rank);
  }
  return ranks;
}

std::string Deadline::name_with_hosts(const std::vector<int>& ranks) const {
  std::set<std::string> hosts;
  for (const int rank : ranks) hosts.insert(job_.channel_.host_name(rank));
  return fmt::format("{} (on {})", name_ranks(ranks), fmt::join(hosts, ", "));
}

std::string Deadline::blame(const std::vector<int>& silent) const {
  if (!silent.empty()) return "no answer from " + name_with_hosts(silent);
  std::map<int, std::string> debts = debts_;
  debts[job_.channel_.rank()] = owed_();
  std::vector<int> late;
  for (const auto& [rank, debt] : debts) {
    if (!debt.empty()) late.push_back(rank);
  }
  if (late.empty()) return "every rank answers, but nothing moves";
  return fmt::format("it is held up by {}; rank {} {}", name_with_hosts(late), late.front(),
                     debts[late.front()]);
}

}  // namespace repliq::detail
