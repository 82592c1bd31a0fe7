#include "comm/call.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <map>

#include "comm/mpi_library.hpp"
#include "core/abandon.hpp"
#include "core/ranges.hpp"
#include "core/units.hpp"

namespace repliq::detail {
namespace {

int checked_count(std::size_t bytes) {
  if (bytes > INT_MAX) fail(ErrorCode::transport, "a control message is larger than 2 GiB");
  return static_cast<int>(bytes);
}

/// Texts, each with the ranks that gave it, in the order of their lowest ranks.
class Testimony {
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
  Job::Vote& vote = *job_.vote_ = {hash, ~hash, failure_ ? 1U : 0U, value};
  if (ranks() > 1) {
    Request request;
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, vote.data(), static_cast<int>(vote.size()), MPI_UINT64_T,
                             MPI_MAX, channel().handle(), request.out()),
              "MPI_Iallreduce");
    finish(request, "the other ranks");
  }
  if (vote[0] != ~vote[1] || vote[2] != 0) throw_agreed_error();
  return vote[3];
}

void Call::refuse(std::string_view cause) {
  attempt([&] { reject("{}", cause); });
  agree();
}

void Call::throw_agreed_error() {
  MessageWriter writer;
  writer.put_text(description_);
  if (failure_) writer.put(failure_->code).put_text(failure_->message);
  const std::vector<Message> reports = all_gather(writer.take());

  Testimony calls;
  Testimony failures;
  std::vector<int> strays;
  std::vector<int> failed;
  ErrorCode code = ErrorCode::other;
  for (int rank = 0; rank < ranks(); ++rank) {
    MessageReader reader(reports[rank]);
    const std::string_view call = reader.get_text();
    calls.add(call, rank);
    if (call != calls.first()) strays.push_back(rank);
    if (reader.done()) continue;
    const auto rank_code = reader.get<ErrorCode>();
    if (failed.empty()) code = rank_code;
    failures.add(reader.get_text(), rank);
    failed.push_back(rank);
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

Message Call::broadcast(Message message, int root) {
  if (ranks() == 1) return message;
  const auto exchange = [&](void* data, std::size_t bytes) {
    Request request;
    check_mpi(
        MPI_Ibcast(data, checked_count(bytes), MPI_BYTE, root, channel().handle(), request.out()),
        "MPI_Ibcast");
    finish(request, "the list of changes");
  };
  std::size_t& size = kept(message.size());
  exchange(&size, sizeof size);
  Message& buffer = kept(std::move(message));
  buffer.resize(size);
  for (std::size_t at = 0; at < size; at += gib) exchange(&buffer[at], std::min(gib, size - at));
  return std::move(buffer);
}

std::vector<Message> Call::all_gather(const Message& message) {
  const int& my_size = kept(checked_count(message.size()));
  std::vector<int>& sizes = kept(std::vector<int>(ranks()));
  Request request;
  check_mpi(MPI_Iallgather(&my_size, 1, MPI_INT, sizes.data(), 1, MPI_INT, channel().handle(),
                           request.out()),
            "MPI_Iallgather");
  finish(request, "the other ranks");

  std::vector<int>& offsets = kept(std::vector<int>());
  std::size_t total = 0;
  for (const int size : sizes) offsets.push_back(checked_count(std::exchange(total, total + size)));
  Message& all = kept(Message(checked_count(total), '\0'));
  std::ranges::copy(message, all.begin() + offsets[rank()]);
  all_gather_in_place(all.data(), sizes, offsets);

  std::vector<Message> messages;
  messages.reserve(sizes.size());
  for (int rank = 0; rank < ranks(); ++rank)
    messages.push_back(all.substr(offsets[rank], sizes[rank]));
  return messages;
}

void Call::all_gather_in_place(void* all, std::span<const int> sizes, std::span<const int> starts) {
  if (ranks() == 1) return;
  Request request;
  check_mpi(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, all, sizes.data(), starts.data(), MPI_BYTE,
                            channel().handle(), request.out()),
            "MPI_Iallgatherv");
  finish(request, "the other ranks");
}

void Call::send(Message message, std::span<const int> to) {
  const std::size_t& size = kept<std::size_t>(checked_count(message.size()));
  const Message& body = kept(std::move(message));
  std::vector<Request> requests;
  for (const int rank : to) {
    requests.push_back(channel().send(std::as_bytes(std::span(&size, 1)), rank, Tag::control));
    requests.push_back(channel().send(std::as_bytes(std::span(body)), rank, Tag::control));
  }
  for (const Request& request : requests) finish(request, "the other ranks of its node");
}

Message Call::receive(int from) {
  const std::string what = fmt::format("rank {}", from);
  std::size_t& size = kept<std::size_t>(0);
  finish(channel().receive(std::as_writable_bytes(std::span(&size, 1)), from, Tag::control), what);
  Message& body = kept(Message(size, '\0'));
  finish(channel().receive(std::as_writable_bytes(std::span(body)), from, Tag::control), what);
  return std::move(body);
}

void Call::wait(std::string_view what, FunctionRef<bool()> done) {
  const TraceScope traced(job_.trace_, Trace::Kind::wait, what);
  const auto awaited = [&] {
    const std::string subject = subject_ ? subject_() : "";
    return subject.empty() ? std::string(what) : fmt::format("{} ({})", what, subject);
  };
  deadline_.restart();
  // Notices cost a probe, which a short wait can do without.
  constexpr auto notice_period = std::chrono::milliseconds(1);
  Clock::time_point next_notices = Clock::now() + notice_period;
  while (!done()) {
    if (Clock::now() >= next_notices) {
      deadline_.serve();
      stop_if_interrupted();
      deadline_.enforce(awaited);
      next_notices = Clock::now() + notice_period;
    }
    back_off(deadline_.idle());
  }
  deadline_.restart();
}

void Call::finish(Request request, std::string_view what) {
  wait(what, [&] { return request.test(); });
}

void Call::keep_alive() {
  deadline_.note_work();
  deadline_.serve();
  stop_if_interrupted();
}

void Call::stop_if_interrupted() {
  if (job_.interrupted()) throw job_.fail_for_interrupt(description_);
}

void Call::raise_alarm() {
  job_.notices_.send_to_others({.kind = Notice::Kind::alarm, .call = number_});
}

void Call::abandon_buffers() noexcept {
  abandon(job_.vote_);
  for (auto& buffer : job_.buffers_) abandon(std::move(buffer));
}

}  // namespace repliq::detail
