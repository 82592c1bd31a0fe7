#include "net/mesh.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <unordered_map>

#include <asio/post.hpp>
#include <asio/redirect_error.hpp>
#include <asio/use_awaitable.hpp>
#include <sys/resource.h>

#include "net/tcp/link.hpp"

namespace repliq::detail {
namespace {

using asio::awaitable;
using LinkRef = std::shared_ptr<Link>;

/// Leaves descriptors for clients that have not shown the token yet, and for the application.
std::size_t most_links() {
  constexpr rlim_t reserved = 384;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur, reserved + 16, reserved + 4096) - reserved;
}

Hello hello_for(Purpose purpose) {
  Hello hello;
  hello.protocol = protocol_version;
  hello.purpose = purpose;
  return hello;
}

void require_accepted(const Reply& reply) {
  if (reply.verdict != Verdict::accepted) {
    throw Error(reply.verdict == Verdict::busy ? ErrorCode::transport : ErrorCode::mismatch,
                reply.text.empty() ? "no store is served there" : reply.text);
  }
}

/// With a numeric address to advertise. A machine that has only a loopback advertises that.
Binding binding_like(const std::string& host) try {
  const Binding binding = bind_towards(host);
  return binding.local.is_unspecified() ? Binding{binding.local, bind_to_interface("").advertised}
                                        : binding;
} catch (const Error&) {
  return bind_towards("127.0.0.1");
}

class TcpMesh final : public Mesh, private Link::Listener {
 public:
  explicit TcpMesh(Setup setup)
      : setup_(std::move(setup)), network_(setup_.token), next_caller_(setup_.first_caller) {
    card_.name = setup_.name;
    network_.spawn(keep_leases());
  }
  ~TcpMesh() override { network_.stop(); }

  const Peers& peers() const noexcept override { return peers_; }
  Meter& meter_in(Traffic& traffic) const noexcept override { return traffic.tcp; }
  const Card& card() const noexcept override { return card_; }

  std::string listen(std::string_view text) override try {
    const Address address = Address::parse(text, 0);
    std::error_code is_a_name;
    const asio::ip::address numeric = asio::ip::make_address(address.host, is_a_name);
    const Binding binding =
        is_a_name ? bind_towards(address.host)
                  : Binding{numeric, numeric.is_unspecified() ? card_.host_name : address.host};
    return Address{binding.advertised, start_listening(binding.local, address.port)}.to_string();
  } catch (const std::system_error& error) {
    fail(ErrorCode::transport, "cannot listen at {}: {}", quote(text), error.code().message());
  }

  void listen_like(const std::string& host) override try {
    const auto [local, advertised, is_own] = binding_like(host);
    card_.address = advertised;
    card_.port = network_.listen(local, 0);
    accept_callers();
  } catch (const std::system_error& error) {
    fail(ErrorCode::transport, "cannot listen on the way to {}: {}", quote(host),
         error.code().message());
  }

  void connect(int peer, std::string_view address, std::uint64_t nonce) override {
    Hello hello = hello_for(nonce == 0 ? Purpose::follow : Purpose::relay);
    hello.group = nonce;
    asio::post(network_.io(), [this, peer, hello, address = Address::parse(address)] {
      const bool is_server = hello.purpose == Purpose::follow;
      add_link(peer, is_server ? Link::Kind::server : Link::Kind::relay);
      network_.spawn(call(peer, address, hello));
    });
  }

  void disconnect(int peer, std::string cause) override {
    with_link(peer, [cause = std::move(cause)](Link* link) {
      if (link != nullptr) link->end(cause);
    });
  }

  void set_lease(std::chrono::milliseconds lease) override {
    asio::post(network_.io(), [this, lease] {
      lease_ = lease;
      ticks_.cancel();
    });
  }

  Request send(std::span<const std::byte> bytes, int to, Tag tag) override {
    const Link::Transfer transfer{{const_cast<std::byte*>(bytes.data()), bytes.size()}, begin(to)};
    with_link(to, [this, transfer, tag](Link* link) {
      link != nullptr ? link->send(transfer, tag) : on_finished(transfer.handle);
    });
    return {this, nullptr, transfer.handle};
  }

  Request receive(std::span<std::byte> bytes, int from, Tag /*tag*/) override {
    const Link::Transfer transfer{bytes, begin(from)};
    with_link(from, [transfer](Link* link) {
      if (link != nullptr) link->receive(transfer);
    });
    return {this, nullptr, transfer.handle};
  }

  std::optional<Incoming> next_message(Tag /*tag*/) override {
    const std::lock_guard lock(mutex_);
    if (inbox_.empty()) return std::nullopt;
    Incoming message = std::move(inbox_.front());
    inbox_.pop_front();
    return message;
  }

  void poll(std::span<Request> requests) override {
    const std::lock_guard lock(mutex_);
    for (Request& request : requests) {
      if (!unfinished_.contains(request.handle)) request = {};
    }
  }

  /// A loop is woken when there is news, and so need not wait for any.
  void pause(Clock::duration /*idle*/, std::uint64_t& /*progress*/) override {}

  std::vector<Change> take_changes() override {
    const std::lock_guard lock(mutex_);
    return std::exchange(changes_, {});
  }

  void release(int peer) override {
    const std::lock_guard lock(mutex_);
    std::erase_if(unfinished_, [&](const auto& entry) { return entry.second == peer; });
    std::erase_if(inbox_, [&](const Incoming& message) { return message.from == peer; });
    heard_.erase(peer);
  }

  Clock::duration silence_of(int peer) const override {
    const std::lock_guard lock(mutex_);
    const auto heard = heard_.find(peer);
    return heard != heard_.end() ? Clock::now() - heard->second : Clock::duration();
  }

  void close(bool /*orderly*/) noexcept override {
    network_.stop();
    const std::lock_guard lock(mutex_);
    unfinished_.clear();
    inbox_.clear();
  }

 private:
  std::uint64_t begin(int peer) {
    const std::lock_guard lock(mutex_);
    unfinished_[++last_handle_] = peer;
    return last_handle_;
  }

  /// Runs `step` on the network's thread, with null if the link has ended.
  template <class Step>
  void with_link(int peer, Step step) {
    asio::post(network_.io(), [this, peer, step = std::move(step)] {
      const auto found = links_.find(peer);
      step(found != links_.end() ? found->second.get() : nullptr);
    });
  }

  std::uint16_t start_listening(const asio::ip::address& local, std::uint16_t port) {
    port = network_.listen(local, port);
    accept_callers();
    return port;
  }

  void accept_callers() {
    network_.accept([this](ConnectionRef connection, Hello hello) {
      return answer(std::move(connection), std::move(hello));
    });
  }

  // The rest runs on the network's thread.

  template <class Step>
  void report(Step step) {
    std::unique_lock lock(mutex_);
    step();
    lock.unlock();
    setup_.wake();
  }

  void on_message(int peer, std::shared_ptr<Message> text) override {
    report([&] {
      inbox_.push_back({peer, std::move(text)});
      heard_[peer] = Clock::now();
    });
  }
  void on_finished(std::uint64_t handle) override {
    report([&] { unfinished_.erase(handle); });
  }

  LinkRef add_link(int peer, Link::Kind kind) {
    return links_[peer] =
               std::make_shared<Link>(network_, static_cast<Listener&>(*this), peer, kind);
  }
  void note_opening(int peer, Card card) {
    report([&] {
      changes_.push_back({peer, std::move(card)});
      heard_[peer] = Clock::now();
    });
  }
  void note_end(int peer) {
    const LinkRef link = std::move(links_.extract(peer).mapped());
    report([&] { changes_.push_back(link->ending().value()); });
  }

  /// This process's card, for a peer that it reaches from `local`.
  Card card_at(const asio::ip::address& local) {
    if (setup_.relays && !relay_address_) relay_address_ = {local, start_listening(local, 0)};
    Card card = card_;
    if (relay_address_ && relay_address_->address() == local) {
      card.address = local.to_string();
      card.port = relay_address_->port();
    }
    return card;
  }

  awaitable<void> call(int peer, Address address, Hello hello) {
    const LinkRef link = links_.at(peer);
    try {
      awaitable<void> connecting = network_.connect(&link->socket(), address);
      co_await std::move(connecting);
      hello.card = encode(card_at(link->socket().local_endpoint().address()));
      const ConnectionRef connection = network_.adopt(std::move(link->socket()), false);
      link->use(connection);
      awaitable<Reply> greeting = Network::greet(connection, address, hello);
      const Reply reply = co_await std::move(greeting);
      require_accepted(reply);
      note_opening(peer, decode<Card>(reply.cards.at(0), largest_hello));
      co_await link->run();
    } catch (const std::system_error& error) {
      link->end(error.code().message());
    } catch (const Error& error) {
      link->end(error.what(), error.code());
    } catch (const std::exception& error) {
      link->end(error.what());
    }
    note_end(peer);
  }

  Reply reply_to(const Hello& hello) const {
    const auto refusal = [](std::string text, Verdict verdict = Verdict::refused) {
      return Reply{{}, verdict, std::move(text), {}};
    };
    if (hello.protocol != protocol_version) {
      return refusal(fmt::format(
          "the server speaks version {} of repliq's protocol, and this process version {}; install "
          "one release everywhere",
          protocol_version, hello.protocol));
    }
    if (setup_.describe && hello.purpose == Purpose::store_status)
      return {{}, Verdict::accepted, setup_.describe(), {}};
    const bool is_meant = setup_.describe
                              ? hello.purpose == Purpose::follow
                              : hello.purpose == Purpose::relay && hello.group == card_.nonce;
    if (!is_meant) return refusal({});
    if (links_.size() >= most_links()) {
      return refusal(
          fmt::format("it takes no more than {} followers, which its `ulimit -n` decides",
                      most_links()),
          Verdict::busy);
    }
    return {{}, Verdict::accepted, {}, {encode(card_)}};
  }

  int number_for_caller() {
    for (;;) {
      const int peer = next_caller_;
      next_caller_ = peer + 1 < setup_.first_caller + most_peers ? peer + 1 : setup_.first_caller;
      if (!links_.contains(peer)) return peer;
    }
  }

  awaitable<void> answer(ConnectionRef connection, Hello hello) {
    const Reply reply = reply_to(hello);
    const bool opens_link = !reply.cards.empty();
    Card card = opens_link ? decode<Card>(hello.card, largest_hello) : Card();
    // One that is only answered has a link too, so that it must read the answer within a lease.
    const int peer = number_for_caller();
    const LinkRef link = add_link(peer, Link::Kind::reader);
    link->use(connection);
    try {
      awaitable<void> replying = connection->write_frame(encode(reply));
      co_await std::move(replying);
      if (opens_link) {
        note_opening(peer, std::move(card));
        co_await link->run();
      }
    } catch (const std::exception& error) {
      link->end(error.what());
    }
    link->end("it has been answered");
    note_end(peer);
  }

  awaitable<void> keep_leases() {
    for (std::error_code reset;;) {
      const auto period = std::min<std::chrono::milliseconds>(lease_ / 8, std::chrono::seconds(1));
      ticks_.expires_after(period);
      co_await ticks_.async_wait(asio::redirect_error(asio::use_awaitable, reset));
      for (const auto& [peer, link] : links_) {
        if (reset || !link->tick(period, lease_)) continue;
        // It spoke at some time since the last tick.
        const std::lock_guard lock(mutex_);
        heard_[peer] = std::max(heard_[peer], Clock::now() - period / 2);
      }
    }
  }

  const Setup setup_;
  /// Before the timers and sockets, which must be destroyed first.
  Network network_;
  Card card_ = introduce_this_process();
  const Peers peers_{0, 0, {{card_.node_key, card_.host_name}}};

  std::map<int, LinkRef> links_;
  int next_caller_;
  std::optional<asio::ip::tcp::endpoint> relay_address_;
  std::chrono::milliseconds lease_ = default_lease;
  asio::steady_timer ticks_{network_.io()};

  mutable std::mutex mutex_;
  /// The peer of each transfer, by its handle.
  std::unordered_map<std::uint64_t, int> unfinished_;
  std::uint64_t last_handle_ = 0;
  std::deque<Incoming> inbox_;
  std::vector<Change> changes_;
  std::map<int, Clock::time_point> heard_;
};

}  // namespace

std::unique_ptr<Mesh> make_mesh(Mesh::Setup setup) {
  return std::make_unique<TcpMesh>(std::move(setup));
}

std::string host_of(std::string_view address) { return Address::parse(address, 0).host; }

std::string address_on(const Card& card) {
  std::error_code is_no_address;
  asio::ip::make_address(card.address, is_no_address);
  return card.port == 0 || is_no_address ? "" : Address{card.address, card.port}.to_string();
}

bool listens_on_loopback(const Card& card) {
  std::error_code ignored;
  return asio::ip::make_address(card.address, ignored).is_loopback();
}

Message ask_for_status(std::string_view address, const std::string& token,
                       std::chrono::milliseconds timeout) try {
  Network network(token);
  auto answer =
      network.spawn(network.call(Address::parse(address), hello_for(Purpose::store_status)));
  if (answer.wait_for(timeout) != std::future_status::ready)
    fail(ErrorCode::timeout, "{} has not answered in {} s", address, in_seconds(timeout));
  network.stop();
  Reply reply = answer.get().reply;
  require_accepted(reply);
  return std::move(reply.text);
} catch (const std::system_error& error) {
  fail(ErrorCode::transport, "cannot reach {}: {}", address, error.code().message());
}

}  // namespace repliq::detail
