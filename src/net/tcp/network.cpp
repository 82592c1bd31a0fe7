#include "net/tcp/network.hpp"

#include <csignal>

#include <asio/connect.hpp>
#include <asio/executor_work_guard.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <asio/use_awaitable.hpp>
#include <pthread.h>

namespace repliq::detail {

using asio::awaitable;
using asio::use_awaitable;
using asio::ip::tcp;
using namespace std::chrono_literals;

Network::Network(std::string_view token) : tls_(token) {
  thread_ = std::thread([this] {
    // A write to a peer that has gone raises SIGPIPE, which must not end the application.
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), "repliq-tcp");
    const auto until_stopped = asio::make_work_guard(io_);
    io_.run();
  });
}

void Network::stop() noexcept {
  if (!thread_.joinable()) return;
  io_.stop();
  thread_.join();
  stop_listening();
  for (const auto& each : connections_) {
    if (const ConnectionRef connection = each.lock()) connection->close();
  }
}

std::uint16_t Network::listen(const asio::ip::address& address, std::uint16_t port) {
  acceptor_ = tcp::acceptor(io_, {address, port});
  uninherited_acceptor_.emplace(acceptor_.native_handle());
  return acceptor_.local_endpoint().port();
}

void Network::stop_listening() noexcept {
  uninherited_acceptor_.reset();
  std::error_code ignored;
  ignored = acceptor_.close(ignored);
}

void Network::accept(Handler handler) { spawn(accept_clients(std::move(handler))); }

awaitable<void> Network::sleep(std::chrono::milliseconds time) {
  asio::steady_timer timer(io_, time);
  co_await timer.async_wait(use_awaitable);
}

awaitable<void> Network::give_way_after(std::size_t bytes) {
  if (bytes >= 64 << 10) co_await asio::post(io_, use_awaitable);
}

ConnectionRef Network::adopt(tcp::socket socket, bool is_server) {
  if (connections_.size() == connections_.capacity())
    std::erase_if(connections_, [](const auto& each) { return each.expired(); });
  auto connection = std::make_shared<Connection>(std::move(socket), tls_, is_server);
  connections_.push_back(connection);
  return connection;
}

awaitable<void> Network::accept_clients(Handler handler) {
  constexpr std::size_t most_strangers = 128;
  while (acceptor_.is_open()) {
    try {
      tcp::socket socket(io_);
      co_await acceptor_.async_accept(socket, use_awaitable);
      const ConnectionRef connection = adopt(std::move(socket), true);
      strangers_.remove_if([](const auto& each) { return each.expired(); });
      if (strangers_.size() == most_strangers) {
        strangers_.front().lock()->shut_down();  // If it is one of ours, it tries again.
        strangers_.pop_front();
      }
      strangers_.push_back(connection);
      spawn(admit(connection, handler));
      continue;
    } catch (const std::exception&) {
      // The client has gone already, or descriptors are short for now.
    }
    co_await sleep(10ms);
  }
}

awaitable<void> Network::admit(ConnectionRef connection, Handler handler) {
  asio::steady_timer patience(io_, 10s);
  patience.async_wait([stranger = std::weak_ptr(connection)](std::error_code cancelled) {
    if (const ConnectionRef slow = stranger.lock(); slow && !cancelled) slow->shut_down();
  });
  try {
    co_await connection->handshake();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::mismatch) ++refused_clients_;
    throw;
  }
  const Message text = co_await connection->read_frame(largest_hello);
  // A timer that has fired already is about to hang up, so the client must not be answered.
  if (patience.cancel() == 0) co_return;
  if (strangers_.remove_if([&](const auto& each) { return each.lock() == connection; }) == 0)
    co_return;
  awaitable<void> served = handler(connection, decode<Hello>(text, largest_hello));
  co_await std::move(served);
}

awaitable<void> Network::connect(tcp::socket* socket, Address address) {
  std::vector<tcp::endpoint> candidates;
  std::error_code is_a_name;
  if (const auto numeric = asio::ip::make_address(address.host, is_a_name); !is_a_name) {
    candidates.emplace_back(numeric, address.port);
  } else {
    tcp::resolver resolver(io_);
    const std::string port = std::to_string(address.port);
    const auto found = co_await resolver.async_resolve(
        address.host, port, tcp::resolver::numeric_service, use_awaitable);
    candidates.assign(found.begin(), found.end());
  }
  co_await asio::async_connect(*socket, candidates, use_awaitable);
  // With nobody listening, the kernel may pick that very port for us, and connect it to itself.
  if (socket->local_endpoint() == socket->remote_endpoint()) {
    socket->set_option(tcp::socket::linger(true, 0));
    throw std::system_error(asio::error::connection_refused);
  }
}

awaitable<Reply> Network::greet(ConnectionRef connection, Address address, Hello hello) {
  try {
    co_await connection->handshake();
    awaitable<void> greeting = connection->write_frame(encode(hello));
    co_await std::move(greeting);
    const Message text = co_await connection->read_frame(largest_reply);
    co_return decode<Reply>(text, largest_reply);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::mismatch) throw;
    fail(ErrorCode::mismatch, "{} has another token (REPLIQ_TOKEN), or is not repliq; {}",
         address.to_string(), error.what());
  }
}

awaitable<Network::Answered> Network::call(Address address, Hello hello) {
  for (;;) {
    tcp::socket socket(io_);
    awaitable<void> connecting = connect(&socket, address);
    co_await std::move(connecting);
    Answered answered{adopt(std::move(socket), false), {}};
    try {
      awaitable<Reply> greeting = greet(answered.connection, address, hello);
      answered.reply = co_await std::move(greeting);
      co_return answered;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::mismatch) throw;
    }
    co_await sleep(50ms);
  }
}

}  // namespace repliq::detail
