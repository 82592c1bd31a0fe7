#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include <asio/awaitable.hpp>
#include <asio/ip/tcp.hpp>

#include "core/wire.hpp"
#include "net/tcp/tls.hpp"
#include "net/tcp/uninherited.hpp"

namespace repliq::detail {

/// Frames over TLS, for the coroutines of one thread. A failure is thrown as an Error, whose code
/// is `mismatch` if the peer does not speak TLS with our key, and otherwise `transport`.
class Connection {
 public:
  /// Goes before each frame's bytes.
  struct Header {
    std::uint32_t bytes;
    std::uint32_t tag;
  };

  Connection(asio::ip::tcp::socket socket, const TlsContext& tls, bool is_server);
  ~Connection() { close(); }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  asio::awaitable<void> handshake();
  /// Returns when the kernel has the whole frame.
  asio::awaitable<void> write_frame(std::span<const std::byte> bytes, std::uint32_t tag = 0);
  asio::awaitable<void> write_frame(Message text);
  asio::awaitable<Header> read_header();
  asio::awaitable<void> read(std::span<std::byte> bytes);
  /// The bytes of a frame whose header has been read. Throws if there are more than `limit`.
  asio::awaitable<Message> read_text(Header header, std::size_t limit);
  asio::awaitable<Message> read_frame(std::size_t limit);

  /// How many bytes the socket has given and taken so far, by which to tell slow from stuck.
  std::uint64_t bytes_read() const { return BIO_number_read(SSL_get_rbio(session_.get())); }
  std::uint64_t bytes_written() const {
    return BIO_number_written(BIO_next(SSL_get_wbio(session_.get())));
  }

  /// Makes what is waiting on the connection fail, and tells the peer.
  void shut_down() noexcept;
  /// Only once no coroutine will go on with it.
  void close() noexcept;

 private:
  /// Waits until the TLS call that returned `result` can be tried again, or throws why it cannot.
  asio::awaitable<void> wait_to_retry(int result);

  asio::ip::tcp::socket socket_;
  std::optional<Uninherited> uninherited_;
  TlsContext::Session session_;
};

using ConnectionRef = std::shared_ptr<Connection>;

}  // namespace repliq::detail
