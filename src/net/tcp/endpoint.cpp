#include "net/tcp/endpoint.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>

#include <asio/post.hpp>
#include <asio/redirect_error.hpp>
#include <asio/steady_timer.hpp>
#include <asio/use_awaitable.hpp>

#include "core/backoff.hpp"

namespace repliq::detail {
namespace {

using asio::awaitable;
using asio::use_awaitable;

Peers peers_from(int rank, const std::vector<Card>& cards) {
  std::vector<Peers::Place> places;
  for (const Card& card : cards) places.push_back({card.node_key, card.host_name});
  return {rank, cards.front().nonce, places};
}

class TcpEndpoint final : public Endpoint {
 public:
  TcpEndpoint(std::unique_ptr<Network> network, int rank, std::vector<Card> cards, Tenure tenure)
      : network_(std::move(network)),
        tenure_(std::move(tenure)),
        cards_(std::move(cards)),
        peers_(peers_from(rank, cards_)) {
    network_->accept([this](ConnectionRef connection, Hello hello) {
      return serve(std::move(connection), std::move(hello));
    });
  }
  ~TcpEndpoint() override { network_->stop(); }

  const Peers& peers() const noexcept override { return peers_; }
  Meter& meter_in(Traffic& traffic) const noexcept override { return traffic.tcp; }

  Request send(std::span<const std::byte> bytes, int to, Tag tag) override {
    const std::lock_guard lock(mutex_);
    Channel& channel = channel_for(Direction::out, to, tag);
    if (!std::exchange(channel.opened, true))
      network_->spawn(write_to(to, channel_tag(tag), &channel));
    return enqueue(channel, {{const_cast<std::byte*>(bytes.data()), bytes.size()}, tag});
  }

  Request receive(std::span<std::byte> bytes, int from, Tag tag) override {
    const std::lock_guard lock(mutex_);
    return enqueue(channel_for(Direction::in, from, tag), {bytes, tag});
  }

  std::optional<Incoming> next_message(Tag tag) override {
    const std::lock_guard lock(mutex_);
    const auto inbox = inboxes_.find(tag);
    if (inbox == inboxes_.end() || inbox->second.empty()) return std::nullopt;
    Incoming message = std::move(inbox->second.front());
    inbox->second.pop_front();
    return message;
  }

  void poll(std::span<Request> requests) override {
    for (Request& request : requests) {
      if (!request.finished() &&
          static_cast<const Channel*>(request.queue)->finished >= request.handle)
        request = {};
    }
  }

  /// A thread that spun would take the core from the one that does the transfers.
  void pause(Clock::duration idle, std::uint64_t& progress) override {
    std::unique_lock lock(mutex_);
    if (all_finished_ == all_posted_ && all_finished_ == progress) {
      lock.unlock();
      return back_off(idle);
    }
    // The loop may be waiting for shared memory or a GPU too, which wake nobody.
    const auto longest = std::clamp<Clock::duration>(idle, std::chrono::microseconds(200),
                                                     std::chrono::milliseconds(1));
    progressed_.wait_for(lock, longest, [&] { return all_finished_ != progress; });
    progress = all_finished_;
  }

  std::optional<Loss> lost_peer() const override {
    // A peer's last message, which says why it left, may be a moment behind on another connection.
    constexpr std::chrono::milliseconds last_words(100);
    const std::lock_guard lock(mutex_);
    return loss_ && Clock::now() - lost_at_ > last_words ? loss_ : std::nullopt;
  }

  const Tenure* tenure() const noexcept override { return tenure_.membership ? &tenure_ : nullptr; }
  bool has_let_go() const noexcept override { return has_let_go_; }

  void close(bool orderly) noexcept override {
    // The notices of a failure may still be waiting for their connections.
    for (const Clock::time_point start = Clock::now();
         !orderly && !tenure_.membership && has_unsent_messages() &&
         Clock::now() - start < std::chrono::seconds(1);)
      back_off(Clock::now() - start);
    network_->stop();
    has_let_go_ = true;
  }

 private:
  enum class Direction { in, out };
  struct Transfer {
    std::span<std::byte> bytes;
    Tag tag;
  };
  /// The transfers of one connection, which finish in the order in which they were posted.
  struct Channel {
    explicit Channel(asio::io_context& io) : wakeup(io, Clock::time_point::max()) {}

    std::deque<Transfer> waiting;
    std::uint64_t posted = 0;
    std::atomic<std::uint64_t> finished = 0;
    bool opened = false;
    bool broken = false;
    /// Whether its coroutine waits for `wakeup` to be cancelled.
    bool asleep = false;
    asio::steady_timer wakeup;
  };

  static Tag channel_tag(Tag tag) { return std::min(tag, Tag::notice); }

  // The caller of these two holds the mutex.

  Channel& channel_for(Direction direction, int peer, Tag tag) {
    return channels_.try_emplace({direction, peer, channel_tag(tag)}, network_->io()).first->second;
  }

  Request enqueue(Channel& channel, Transfer transfer) {
    channel.waiting.push_back(transfer);
    ++all_posted_;
    if (std::exchange(channel.asleep, false))
      asio::post(network_->io(), [&channel] { channel.wakeup.cancel(); });
    return {this, &channel, ++channel.posted};
  }

  bool has_unsent_messages() const {
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(channels_, [](const auto& entry) {
      const Channel& channel = entry.second;
      return carries_messages(std::get<Tag>(entry.first)) && !channel.broken &&
             channel.finished < channel.posted;
    });
  }

  // The rest runs on the network's thread.

  void finish_oldest(Channel& channel) {
    {
      const std::lock_guard lock(mutex_);
      ++channel.finished;
      ++all_finished_;
    }
    progressed_.notify_all();
  }

  void lose(int peer, Channel& channel, std::string cause) {
    const std::lock_guard lock(mutex_);
    channel.broken = true;
    if (loss_) return;
    loss_ = {peer, std::move(cause)};
    lost_at_ = Clock::now();
  }

  std::optional<Transfer> take_or_sleep(Channel& channel) {
    const std::lock_guard lock(mutex_);
    if ((channel.asleep = channel.waiting.empty())) return std::nullopt;
    const Transfer transfer = channel.waiting.front();
    channel.waiting.pop_front();
    return transfer;
  }

  awaitable<Transfer> next_transfer(Channel* channel) {
    for (std::error_code woken;;) {
      if (const std::optional<Transfer> transfer = take_or_sleep(*channel)) co_return *transfer;
      co_await channel->wakeup.async_wait(asio::redirect_error(use_awaitable, woken));
    }
  }

  /// A refusal means that the peer has gone. A route or a name may be missing for only a moment.
  awaitable<Network::Answered> call_patiently(Address address, Hello hello) {
    for (const Clock::time_point give_up = Clock::now() + std::chrono::seconds(10);;) {
      try {
        awaitable<Network::Answered> calling = network_->call(address, hello);
        co_return co_await std::move(calling);
      } catch (const std::system_error& error) {
        if (error.code() == asio::error::connection_refused || Clock::now() > give_up) throw;
      }
      co_await network_->sleep(std::chrono::milliseconds(200));
    }
  }

  awaitable<void> write_to(int peer, Tag tag, Channel* channel) {
    const Address address{cards_[peer].address, cards_[peer].port};
    Hello hello;
    hello.protocol = protocol_version;
    hello.purpose = Purpose::stream;
    hello.rank = peers_.rank();
    hello.group = peers_.id();
    hello.tag = static_cast<std::uint8_t>(tag);
    try {
      awaitable<Network::Answered> calling = call_patiently(address, hello);
      const Network::Answered answered = co_await std::move(calling);
      if (answered.reply.verdict != Verdict::accepted)
        fail(ErrorCode::transport, "another job listens at its address, {}", address.to_string());
      for (;;) {
        const Transfer transfer = co_await next_transfer(channel);
        const std::span<const std::byte> bytes = transfer.bytes;
        co_await answered.connection->write_frame(bytes, static_cast<std::uint32_t>(transfer.tag));
        finish_oldest(*channel);
        co_await network_->give_way_after(bytes.size());
      }
    } catch (const std::system_error& error) {
      const bool own_fault = error.code() == asio::error::no_descriptors;
      lose(peer, *channel,
           fmt::format("cannot reach it at {}: {}{}", address.to_string(), error.code().message(),
                       own_fault ? " in this process; raise `ulimit -n`" : ""));
    } catch (const std::exception& error) {
      lose(peer, *channel, error.what());
    }
  }

  /// Null unless `hello` is from a peer, and for a channel that it has not opened before.
  Channel* open_incoming(const Hello& hello) {
    if (hello.protocol != protocol_version || hello.purpose != Purpose::stream ||
        hello.group != peers_.id() || hello.rank < 0 || hello.rank >= peers_.ranks() ||
        static_cast<Tag>(hello.tag) > Tag::notice)
      return nullptr;
    const std::lock_guard lock(mutex_);
    Channel& channel = channel_for(Direction::in, hello.rank, static_cast<Tag>(hello.tag));
    return std::exchange(channel.opened, true) ? nullptr : &channel;
  }

  void deliver(int from, std::uint32_t tag, Message text) {
    if (tag < static_cast<std::uint32_t>(Tag::notice) ||
        tag > static_cast<std::uint32_t>(Tag::replication))
      fail(ErrorCode::transport, "it sent a message of unknown kind");
    const std::lock_guard lock(mutex_);
    inboxes_[static_cast<Tag>(tag)].push_back({from, std::make_shared<Message>(std::move(text))});
  }

  awaitable<void> serve(ConnectionRef connection, Hello hello) {
    Channel* channel = open_incoming(hello);
    Reply reply;
    reply.verdict = channel != nullptr ? Verdict::accepted : Verdict::refused;
    try {
      awaitable<void> replying = connection->write_frame(encode(reply));
      co_await std::move(replying);
      while (channel != nullptr) {
        const Connection::Header header = co_await connection->read_header();
        if (carries_messages(static_cast<Tag>(hello.tag))) {
          Message text = co_await connection->read_text(header, largest_send);
          deliver(hello.rank, header.tag, std::move(text));
        } else {
          const Transfer transfer = co_await next_transfer(channel);
          if (transfer.bytes.size() != header.bytes)
            fail(ErrorCode::transport, "it sent {} bytes where {} were due", header.bytes,
                 transfer.bytes.size());
          co_await connection->read(transfer.bytes);
          finish_oldest(*channel);
        }
        co_await network_->give_way_after(header.bytes);
      }
    } catch (const std::exception& error) {
      if (channel != nullptr) lose(hello.rank, *channel, error.what());
    }
  }

  /// First, since the channels' timers must be destroyed before it.
  std::unique_ptr<Network> network_;
  const Tenure tenure_;
  std::atomic<bool> has_let_go_ = false;
  const std::vector<Card> cards_;
  const Peers peers_;

  mutable std::mutex mutex_;
  std::map<std::tuple<Direction, int, Tag>, Channel> channels_;
  std::map<Tag, std::deque<Incoming>> inboxes_;
  std::uint64_t all_posted_ = 0;
  std::uint64_t all_finished_ = 0;
  std::condition_variable progressed_;
  std::optional<Loss> loss_;
  Clock::time_point lost_at_;
};

}  // namespace

std::unique_ptr<Endpoint> make_tcp_endpoint(std::unique_ptr<Network> network, int rank,
                                            std::vector<Card> cards, Tenure tenure) {
  return std::make_unique<TcpEndpoint>(std::move(network), rank, std::move(cards),
                                       std::move(tenure));
}

}  // namespace repliq::detail
