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

void Deadline::serve() {
  job_.require_sound();
  if (job_.channel_.ranks() == 1) return;
  if (job_.service_is_progress_ && job_.last_service_.load() > last_sign_of_life_) note_work();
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
        if (notice->call != call_ || last_answers_.empty()) break;
        last_answers_[notice->sender] = Clock::now();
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

void Deadline::enforce(std::string_view description, std::string_view wait) {
  const Clock::duration timeout = job_.timeout_;
  const Clock::duration between_roll_calls = timeout / 8;
  if (idle() < between_roll_calls) return;
  const Clock::time_point now = Clock::now();
  // After a pause of this process's own, the others need a chance to answer.
  if (last_answers_.empty() || now - last_roll_call_ > timeout / 2) {
    last_sign_of_life_ = std::max(last_sign_of_life_, now - timeout / 2);
  }
  if (now - last_roll_call_ >= between_roll_calls) {
    last_roll_call_ = now;
    last_answers_.resize(job_.channel_.ranks());
    job_.notices_.send_to_others({.kind = Notice::Kind::roll_call, .call = call_});
  }
  if (idle() < timeout) return;

  const std::string silent = name_silent_ranks();
  throw job_.fail(
      ErrorCode::timeout,
      fmt::format("{} timed out after {} s (REPLIQ_TIMEOUT) while rank {} was waiting for {}: {}",
                  description, std::chrono::duration<double>(timeout).count(), job_.channel_.rank(),
                  wait, silent.empty() ? "every rank answers, but nothing moves" : silent));
}

std::string Deadline::name_silent_ranks() const {
  std::vector<int> ranks;
  std::set<std::string> hosts;
  for (int rank = 0; rank < job_.channel_.ranks(); ++rank) {
    if (rank == job_.channel_.rank() ||
        Clock::now() - last_answers_[rank] < Clock::duration(job_.timeout_) / 2)
      continue;
    ranks.push_back(rank);
    hosts.insert(job_.channel_.host_name(rank));
  }
  if (ranks.empty()) return {};
  std::string places;
  for (const std::string& host : hosts) places += (places.empty() ? "" : ", ") + host;
  return fmt::format("no answer from {} (on {})", name_ranks(ranks), places);
}

}  // namespace repliq::detail
