#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>

#include "net/tcp/address.hpp"
#include "net/tcp/connection.hpp"
#include "net/tcp/handshake.hpp"

namespace repliq::detail {

/// A thread that runs coroutines, and the connections that they make and accept with one token.
///
/// A client that has not shown the token and said hello gets nothing but a little time, and only a
/// few such are kept at once, so they can neither delay the others nor use up descriptors.
class Network {
 public:
  struct Answered {
    ConnectionRef connection;
    Reply reply;
  };
  using Handler = std::function<asio::awaitable<void>(ConnectionRef, Hello)>;

  explicit Network(std::string_view token);
  ~Network() { stop(); }
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  asio::io_context& io() noexcept { return io_; }
  /// Runs a coroutine on the network's thread.
  template <class Result>
  std::future<Result> spawn(asio::awaitable<Result> work) {
    // asio::use_future would start two more threads for each of the machine's cores.
    std::promise<Result> promise;
    std::future<Result> outcome = promise.get_future();
    asio::co_spawn(
        io_, std::move(work),
        [promise = std::move(promise)](const std::exception_ptr& error, auto... result) mutable {
          error ? promise.set_exception(error) : promise.set_value(std::move(result)...);
        });
    return outcome;
  }
  /// Ends the thread, wherever its coroutines are, and closes every socket.
  void stop() noexcept;

  /// Returns the port, which the system picks for 0. Throws a std::system_error if it cannot.
  std::uint16_t listen(const asio::ip::address& address, std::uint16_t port);
  /// Gives `handler` each client that has the token and says hello. If it throws, that one is
  /// dropped.
  void accept(Handler handler);
  /// How many clients have failed the TLS handshake.
  int refused_clients() const noexcept { return refused_clients_; }

  // These run on the network's thread.

  void stop_listening() noexcept;
  /// Connects, says `hello`, and waits for the reply, starting over if the other side hangs up.
  /// Throws a std::system_error if nobody listens there, and an Error if the token does not fit.
  asio::awaitable<Answered> call(Address address, Hello hello);
  /// The three steps of one attempt at that, for a caller that may have to break it off.
  asio::awaitable<void> connect(asio::ip::tcp::socket* socket, Address address);
  ConnectionRef adopt(asio::ip::tcp::socket socket, bool is_server);
  static asio::awaitable<Reply> greet(ConnectionRef connection, Address address, Hello hello);

  asio::awaitable<void> sleep(std::chrono::milliseconds time);
  /// A connection that never has to wait must not keep the others from their turn.
  asio::awaitable<void> give_way_after(std::size_t bytes);

 private:
  asio::awaitable<void> accept_clients(Handler handler);
  asio::awaitable<void> admit(ConnectionRef connection, Handler handler);

  TlsContext tls_;
  asio::io_context io_{1};
  asio::ip::tcp::acceptor acceptor_{io_};
  std::optional<Uninherited> uninherited_acceptor_;
  std::vector<std::weak_ptr<Connection>> connections_;
  /// The clients that have not said hello yet, the oldest first.
  std::list<std::weak_ptr<Connection>> strangers_;
  std::atomic<int> refused_clients_ = 0;
  std::thread thread_;
};

}  // namespace repliq::detail
