#include "comm/deadline.hpp"

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "comm/rank_list.hpp"

namespace repliq::detail {

using namespace std::chrono_literals;
using std::chrono::duration_cast;
using std::chrono::milliseconds;

void Deadline::note_work() {
  restart();
  last_work_ = last_sign_of_life_;
}

void Deadline::restart() {
  last_sign_of_life_ = Clock::now();
  roll_call_start_.reset();
}

void Deadline::serve() {
  if (job_.channel_.ranks() == 1) return;
  while (const std::optional<Notice> notice = job_.notices_.poll()) {
    switch (notice->kind) {
      case Notice::Kind::roll_call: {
        const milliseconds idle =
            last_work_ ? duration_cast<milliseconds>(Clock::now() - *last_work_) : -1ms;
        job_.notices_.send({.kind = Notice::Kind::present, .call = notice->call, .idle = idle},
                           notice->sender);
        break;
      }
      case Notice::Kind::present:
        if (notice->call != call_ || !roll_call_start_) break;
        present_[notice->sender] = true;
        if (notice->idle >= 0ms) {
          last_work_elsewhere_ =
              std::max(last_work_elsewhere_, std::optional(Clock::now() - notice->idle));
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

void Deadline::enforce(std::string_view description, std::string_view wait) {
  const milliseconds timeout = job_.timeout_;
  const milliseconds time_to_answer = std::min<milliseconds>(timeout / 2, 10s);
  if (idle() < timeout - time_to_answer) return;
  if (!roll_call_start_) {
    roll_call_start_ = Clock::now();
    present_.assign(job_.channel_.ranks(), false);
    present_[job_.channel_.rank()] = true;
    job_.notices_.send_to_others({.kind = Notice::Kind::roll_call, .call = call_});
  }
  if (Clock::now() - *roll_call_start_ < time_to_answer) return;

  const std::string silent = name_silent_ranks();
  if (silent.empty() && last_work_elsewhere_ > last_sign_of_life_) {
    last_sign_of_life_ = *last_work_elsewhere_;
    roll_call_start_.reset();
    last_work_elsewhere_.reset();
    return;
  }
  throw job_.fail(
      ErrorCode::timeout,
      fmt::format("{} timed out after {} s while rank {} was waiting for {}: {}", description,
                  std::chrono::duration<double>(timeout).count(), job_.channel_.rank(), wait,
                  silent.empty() ? "every rank answers, but nothing moves" : silent));
}

std::string Deadline::name_silent_ranks() const {
  std::vector<int> ranks;
  std::set<std::string> hosts;
  for (int rank = 0; rank < job_.channel_.ranks(); ++rank) {
    if (present_[rank]) continue;
    ranks.push_back(rank);
    hosts.insert(job_.channel_.host_name(rank));
  }
  if (ranks.empty()) return {};
  std::string places;
  for (const std::string& host : hosts) places += (places.empty() ? "" : ", ") + host;
  return fmt::format("no answer from {} (on {})", name_ranks(ranks), places);
}

}  // namespace repliq::detail
