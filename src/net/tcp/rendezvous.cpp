#include "net/tcp/rendezvous.hpp"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

#include "core/ranges.hpp"
#include "net/tcp/network.hpp"

namespace repliq::detail {
namespace {

using asio::awaitable;
using namespace std::chrono_literals;

template <class Result>
bool is_ready(const std::future<Result>& future, std::chrono::milliseconds time) {
  return future.wait_for(time) == std::future_status::ready;
}

std::vector<Message> cards_or_error(Reply reply) {
  if (reply.verdict == Verdict::running) return {};
  if (reply.verdict == Verdict::timed_out) throw FatalError(ErrorCode::timeout, reply.text);
  if (reply.verdict != Verdict::accepted) throw Error(ErrorCode::mismatch, reply.text);
  return std::move(reply.cards);
}

class Host {
 public:
  Host(const Launch& launch, const Address& address, const Card& own)
      : network_(launch.token), ranks_(launch.ranks), address_(address.to_string()), own_(own) {}
  ~Host() { network_.stop(); }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;

  std::vector<Message> run(const asio::ip::address& local, std::uint16_t port, StartClock& clock) {
    try {
      network_.listen(local, port);
    } catch (const std::system_error& error) {
      fail(ErrorCode::transport,
           "rank 0 cannot listen at {}: {}; check that no other process has RANK 0, or choose "
           "another port",
           address_, error.code().message());
    }
    network_.accept([this](ConnectionRef connection, Hello hello) {
      return greet(std::move(connection), std::move(hello));
    });
    try {
      clock.wait(
          [&] {
            std::unique_lock lock(mutex_);
            return decided_.wait_for(lock, 20ms, [&] { return outcome_ || decide_if_complete(); });
          },
          [&] { return name_missing(); });
    } catch (const FatalError& error) {
      if (error.code() != ErrorCode::timeout) throw;
      const std::lock_guard lock(mutex_);
      decide(Verdict::timed_out, error.what());
    }
    // A rank that has frozen since it came is for the first collective call to find.
    is_ready(network_.spawn(tell_everyone()), 10s);
    return cards_or_error(*outcome_);
  }

 private:
  struct Guest {
    ConnectionRef connection;
    Message card;
  };

  // The caller of these three holds the mutex.

  void decide(Verdict verdict, std::string text) {
    if (outcome_) return;
    outcome_.emplace().verdict = verdict;
    outcome_->text = std::move(text);
  }

  bool decide_if_complete() {
    if (std::ssize(guests_) + 1 < ranks_) return false;
    outcome_.emplace().cards = {encode(own_)};
    for (const auto& [rank, guest] : guests_) outcome_->cards.push_back(guest.card);
    return true;
  }

  /// Why a job with this rank in it cannot start, or nothing.
  std::string objection_to(const Hello& hello) const {
    if (hello.protocol != own_.protocol)
      return describe_protocols(0, own_.protocol, hello.rank, hello.protocol);
    if (hello.ranks != ranks_) {
      return fmt::format(
          "ranks disagree on the size of the job: WORLD_SIZE is {} on rank 0, and {} on rank {}",
          ranks_, hello.ranks, hello.rank);
    }
    if (hello.rank < 0 || hello.rank >= ranks_)
      return fmt::format("a job of {} ranks has no rank {}", ranks_, hello.rank);
    if (hello.rank == 0 || guests_.contains(hello.rank))
      return fmt::format("two processes came to {} as rank {}; each needs a RANK of its own",
                         address_, hello.rank);
    return {};
  }

  std::string name_missing() const {
    const std::lock_guard lock(mutex_);
    std::vector<int> never_came;
    std::vector<int> left;
    for (int rank = 1; rank < ranks_; ++rank) {
      if (!guests_.contains(rank)) (seen_.contains(rank) ? left : never_came).push_back(rank);
    }
    std::string text =
        never_came.empty()
            ? fmt::format("{}, which came to {} and left", name_ranks(left), address_)
            : fmt::format("{}, which never came to {}", name_ranks(never_came), address_);
    if (const int refused = network_.refused_clients(); refused > 0)
      text += fmt::format("; clients without the token were refused {} times", refused);
    return text;
  }

  /// Says whether the rank now waits for the outcome, as opposed to having come too late.
  bool enrol(const ConnectionRef& connection, const Hello& hello) {
    const std::lock_guard lock(mutex_);
    if (outcome_) return false;
    if (std::string objection = objection_to(hello); !objection.empty()) {
      decide(Verdict::refused, std::move(objection));
      misfit_ = connection;
    } else {
      guests_[hello.rank] = {connection, hello.card};
      seen_.insert(hello.rank);
    }
    decided_.notify_one();
    return true;
  }

  awaitable<void> greet(ConnectionRef connection, Hello hello) {
    if (hello.purpose == Purpose::offer) {
      const std::lock_guard lock(mutex_);
      decide(Verdict::running, {});
      decided_.notify_one();
    } else if (hello.purpose == Purpose::status || hello.purpose == Purpose::seek) {
      Reply status;
      status.text = name_missing();
      awaitable<void> replying = connection->write_frame(encode(status));
      co_await std::move(replying);
    } else if (hello.purpose == Purpose::join && enrol(connection, hello)) {
      try {
        co_await connection->read_header();
      } catch (const Error&) {
        // It has nothing more to say, so this is how it leaves. Its replacement may take its place.
      }
      const std::lock_guard lock(mutex_);
      if (!outcome_) guests_.erase(hello.rank);
    }
  }

  /// Nothing changes the outcome or the guests by now.
  awaitable<void> tell_everyone() {
    network_.stop_listening();  // Or a quick rank's next context could come to this rendezvous.
    const Message text = encode(*outcome_);
    const std::span<const std::byte> bytes = std::as_bytes(std::span(text));
    if (misfit_) guests_[0] = {misfit_, {}};
    for (const auto& entry : guests_) {
      try {
        co_await entry.second.connection->write_frame(bytes);
      } catch (const Error&) {
        // The first collective call names a rank that has gone.
      }
    }
  }

  Network network_;
  const int ranks_;
  const std::string address_;
  const Card& own_;

  mutable std::mutex mutex_;
  std::condition_variable decided_;
  std::map<int, Guest> guests_;
  std::set<int> seen_;
  /// The process that the job was refused for.
  ConnectionRef misfit_;
  std::optional<Reply> outcome_;
};

/// Calls until rank 0 listens.
awaitable<Reply> keep_calling(Network* network, Address address, Hello hello) {
  for (std::chrono::milliseconds pause = 1ms;; pause = std::min(2 * pause, 200ms)) {
    try {
      awaitable<Network::Answered> calling = network->call(address, hello);
      Network::Answered answered = co_await std::move(calling);
      co_return std::move(answered.reply);
    } catch (const std::system_error&) {
      if (hello.purpose == Purpose::status) throw;
    }
    co_await network->sleep(pause);
  }
}

}  // namespace

std::vector<Message> host_rendezvous(const Launch& launch, const Address& address,
                                     const asio::ip::address& local, const Card& own,
                                     StartClock& clock) {
  return Host(launch, address, own).run(local, address.port, clock);
}

std::vector<Message> attend_rendezvous(const Launch& launch, const Address& address,
                                       const Card& own, StartClock& clock) {
  Network network(launch.token);
  Hello hello;
  hello.protocol = own.protocol;
  hello.rank = launch.rank;
  hello.ranks = launch.ranks;
  hello.card = encode(own);
  std::future<Reply> outcome = network.spawn(keep_calling(&network, address, hello));

  const auto ask_who_is_missing = [&]() -> std::string {
    hello.purpose = Purpose::status;
    std::future<Reply> status = network.spawn(keep_calling(&network, address, hello));
    std::string obstacle = "no answer";
    try {
      if (is_ready(status, 2s)) return status.get().text;
    } catch (const std::system_error& error) {
      obstacle = error.code().message();
    }
    return fmt::format(
        "rank 0, which never came to {} ({}), or has started the job with another rank {}",
        address.to_string(), obstacle, launch.rank);
  };
  try {
    clock.wait([&] { return is_ready(outcome, 20ms); }, ask_who_is_missing);
  } catch (const FatalError& error) {
    // Rank 0 may have given up at the same moment, and knows more.
    if (error.code() != ErrorCode::timeout || !is_ready(outcome, 200ms)) throw;
  }
  return cards_or_error(outcome.get());
}

}  // namespace repliq::detail
