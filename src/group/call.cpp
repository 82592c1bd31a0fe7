#include "group/call.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "core/ranges.hpp"
#include "group/notices.hpp"

namespace repliq::detail {
namespace {

/// Notices cost a probe, which a short wait can do without, as can a call right after another.
constexpr auto notice_period = std::chrono::milliseconds(1);

/// Texts, each with the ranks that gave it, in the order of their lowest ranks.
class TextsByRank {
 public:
  void add(std::string_view text, int rank) {
    const auto [entry, is_new] = index_.try_emplace(text, groups_.size());
    if (is_new) groups_.emplace_back(text, std::vector<int>{});
    groups_[entry->second].second.push_back(rank);
  }
  std::size_t versions() const { return groups_.size(); }
  std::string_view first() const { return groups_.front().first; }

  std::string summary(std::string_view separator) const {
    constexpr std::size_t most = 4;
    std::string text;
    for (std::size_t i = 0; i < std::min(groups_.size(), most); ++i) {
      text += fmt::format("{}{}{}{}", i > 0 ? "; " : "", name_ranks(groups_[i].second), separator,
                          groups_[i].first);
    }
    return groups_.size() > most ? fmt::format("{}; and {} more", text, groups_.size() - most)
                                 : text;
  }

 private:
  std::map<std::string_view, std::size_t> index_;
  std::vector<std::pair<std::string_view, std::vector<int>>> groups_;
};

}  // namespace

std::string name_arrays(std::string_view first, std::size_t count) {
  if (count == 0) return {};
  return "array " + quote(first) + (count > 1 ? fmt::format(" and {} more", count - 1) : "");
}

void Call::attempt(FunctionRef<void()> work) {
  if (failure_) return;
  try {
    work();
  } catch (const FatalError&) {
    throw;
  } catch (const Error& error) {
    failure_ = {error.code(), error.what()};
  } catch (const std::bad_alloc& error) {
    failure_ = {ErrorCode::out_of_memory, error.what()};
  } catch (const std::exception& error) {
    failure_ = {ErrorCode::other, error.what()};
  }
}

std::uint64_t Call::agree(std::uint64_t value) {
  // The maxima of a hash and of its complement are complements only if all hashes are equal.
  const std::uint64_t hash = std::hash<std::string_view>()(description_);
  auto& vote = group_.votes_->front() = {hash, ~hash, failure_ ? 1U : 0U, value, ~value};
  reduce_votes();
  if (vote[0] != ~vote[1] || vote[2] != 0) throw_agreed_error();
  return vote[3];
}

bool Call::agree_on(std::uint64_t value) {
  const std::uint64_t largest = agree(value);
  return largest == ~group_.votes_->front()[4];
}

void Call::refuse(std::string_view cause) {
  attempt([&] { reject("{}", cause); });
  agree();
}

void Call::require_rank(int rank, std::string_view role) const {
  if (rank < 0 || rank >= ranks())
    reject("the {} cannot be rank {}: the job has ranks 0 to {}", role, rank, ranks() - 1);
}

void Call::throw_agreed_error() {
  MessageWriter writer;
  writer.put_text(description_);
  if (failure_) writer.put(failure_->code).put_text(failure_->message);
  const std::vector<Message> reports = all_gather(writer.take());

  TextsByRank calls;
  TextsByRank failures;
  std::vector<int> strays;
  std::vector<int> failed;
  int closing = 0;
  ErrorCode code = ErrorCode::other;
  for (int rank = 0; rank < ranks(); ++rank) {
    MessageReader reader(reports[rank]);
    const std::string_view call = reader.get_text();
    calls.add(call, rank);
    closing += call == closing_call ? 1 : 0;
    if (call != calls.first()) strays.push_back(rank);
    if (reader.done()) continue;
    const auto rank_code = reader.get<ErrorCode>();
    if (failed.empty()) code = rank_code;
    failures.add(reader.get_text(), rank);
    failed.push_back(rank);
  }

  // In a job that outlives lost ranks, a minority that ends early is lost like any other.
  if (closing > 0 && 2 * closing <= ranks() && group_.tenure_ != nullptr) {
    if (description_ == closing_call) fail(ErrorCode::other, "the other ranks go on without it");
    wait("a rank to leave", [] { return false; });
  }
  if (!strays.empty()) {
    const std::string causes = failed.empty() ? "" : ". Besides, " + failures.summary(": ");
    throw AgreedError(ErrorCode::mismatch,
                      "ranks are in different collective calls: " + calls.summary(" in ") + causes,
                      strays);
  }
  const bool alike = failures.versions() == 1 && std::ssize(failed) == ranks();
  throw AgreedError(code, alike ? std::string(failures.first()) : failures.summary(": "), failed);
}

void Call::wait(std::string_view what, FunctionRef<bool()> done) {
  const TraceScope traced(group_.trace(), Trace::Kind::wait, what);
  const auto awaited = [&] {
    const std::string subject = subject_ ? subject_() : "";
    return subject.empty() ? std::string(what) : fmt::format("{} ({})", what, subject);
  };
  roll_call_.restart();
  Clock::time_point next_notices = Clock::now() + notice_period;
  for (std::uint64_t progress = 0, polls = 1; !done(); ++polls) {
    if (Clock::now() >= next_notices) {
      ++group_.polls_;
      roll_call_.serve();
      stop_if_interrupted();
      roll_call_.enforce(awaited);
      next_notices = Clock::now() + notice_period;
    }
    if (group_.caller_is_busy_ || group_.ahead_is_unawaited_) {
      // This thread may share the caller's core. A sleeper gets that back as soon as it wakes, and
      // one that yields only after the caller's time slice. MPI moves a fragment at each poll.
      if (polls % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(250));
    } else {
      endpoint().pause(roll_call_.idle(), progress);
    }
  }
  roll_call_.restart();
}

void Call::begin() {
  group_.require_sound();
  const Clock::time_point now = Clock::now();
  if (now < group_.next_notices_) return roll_call_.note_work();
  group_.next_notices_ = now + notice_period;
  keep_alive();
}

void Call::keep_alive() {
  ++group_.polls_;
  roll_call_.note_work();
  roll_call_.serve();
  stop_if_interrupted();
}

void Call::stop_if_interrupted() {
  // A rank that is alone has nobody to wait for as it closes.
  if (ranks() == 1 && group_.is_closing_) return;
  if (group_.interrupted()) throw group_.fail_for_interrupt(description_);
}

void Call::raise_alarm() {
  group_.notices_.send_to_others(Notice{.kind = Notice::Kind::alarm, .call = number_}.write());
}

void Call::abandon_buffers() noexcept {
  group_.abandon(group_.votes_);
  for (auto& buffer : group_.buffers_) group_.abandon(std::move(buffer));
}

}  // namespace repliq::detail
