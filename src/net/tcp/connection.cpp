#include "net/tcp/connection.hpp"

#include <algorithm>
#include <array>

#include <asio/use_awaitable.hpp>
#include <netinet/tcp.h>
#include <openssl/err.h>

#include <repliq/options.hpp>

#include "core/units.hpp"

namespace repliq::detail {

using asio::awaitable;
using asio::ip::tcp;

Connection::Connection(tcp::socket socket, const TlsContext& tls, bool is_server)
    : socket_(std::move(socket)),
      uninherited_(std::in_place, socket_.native_handle()),
      session_(tls.start_session(socket_.native_handle(), is_server)) {
  socket_.non_blocking(true);
  socket_.set_option(tcp::no_delay(true));
  // A machine that vanishes closes nothing. Its silence ends the connection after a minute.
  socket_.set_option(tcp::socket::keep_alive(true));
  for (const auto& [option, value] :
       {std::pair{TCP_KEEPIDLE, 30}, {TCP_KEEPINTVL, 5}, {TCP_KEEPCNT, 6}})
    setsockopt(socket_.native_handle(), IPPROTO_TCP, option, &value, sizeof value);
  // With little waiting in the kernel, payload stays in the cache, and a message is soon past it.
  constexpr int most_unsent = 128 << 10;
  setsockopt(socket_.native_handle(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &most_unsent,
             sizeof most_unsent);
}

awaitable<void> Connection::wait_to_retry(int result) {
  const int status = SSL_get_error(session_.get(), result);
  if (status == SSL_ERROR_WANT_READ || status == SSL_ERROR_WANT_WRITE) {
    return socket_.async_wait(
        status == SSL_ERROR_WANT_READ ? tcp::socket::wait_read : tcp::socket::wait_write,
        asio::use_awaitable);
  }
  const std::string system_cause = system_error_text();
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  if (status == SSL_ERROR_SSL)
    fail(ErrorCode::mismatch, "TLS failed: {}", reason != nullptr ? reason : "no reason");
  if (status == SSL_ERROR_SYSCALL)
    fail(ErrorCode::transport, "the connection broke: {}", system_cause);
  fail(ErrorCode::transport, "it closed the connection");
}

awaitable<void> Connection::handshake() {
  for (int result = 0; (result = SSL_do_handshake(session_.get())) != 1;)
    co_await wait_to_retry(result);
}

awaitable<void> Connection::write_frame(std::span<const std::byte> bytes, std::uint32_t tag) {
  const Header header{static_cast<std::uint32_t>(bytes.size()), tag};
  const std::array<std::span<const std::byte>, 2> parts{std::as_bytes(std::span(&header, 1)),
                                                        bytes};
  for (const std::span<const std::byte> part : parts) {
    std::size_t written = 0;
    while (!part.empty() && SSL_write_ex(session_.get(), part.data(), part.size(), &written) != 1)
      co_await wait_to_retry(0);
  }
  BIO* buffer = SSL_get_wbio(session_.get());
  while (BIO_flush(buffer) != 1) {
    if (!BIO_should_retry(buffer))
      fail(ErrorCode::transport, "the connection broke: {}", system_error_text());
    co_await socket_.async_wait(tcp::socket::wait_write, asio::use_awaitable);
  }
}

awaitable<void> Connection::write_frame(Message text) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(text));
  co_await write_frame(bytes);
}

awaitable<void> Connection::read(std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    std::size_t count = 0;
    if (SSL_read_ex(session_.get(), bytes.data(), bytes.size(), &count) != 1)
      co_await wait_to_retry(0);
    bytes = bytes.subspan(count);
  }
}

awaitable<Connection::Header> Connection::read_header() {
  Header header{};
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(&header, 1));
  co_await read(bytes);
  co_return header;
}

awaitable<Message> Connection::read_text(Header header, std::size_t limit) {
  if (header.bytes > limit)
    fail(ErrorCode::mismatch, "it sent a message of {}, and the limit is {}",
         format_size(header.bytes), format_size(limit));
  // Memory is taken as the bytes arrive, and not on the word of the header.
  Message text;
  while (text.size() < header.bytes) {
    const std::size_t filled = text.size();
    text.resize(std::min<std::size_t>(header.bytes, 2 * filled + mib));
    const std::span<std::byte> room = std::as_writable_bytes(std::span(text).subspan(filled));
    co_await read(room);
  }
  co_return text;
}

awaitable<Message> Connection::read_frame(std::size_t limit) {
  const Header header = co_await read_header();
  co_return co_await read_text(header, limit);
}

void Connection::shut_down() noexcept {
  if (socket_.is_open()) ::shutdown(socket_.native_handle(), SHUT_RDWR);
}

void Connection::close() noexcept {
  uninherited_.reset();
  std::error_code ignored;
  ignored = socket_.close(ignored);
}

}  // namespace repliq::detail
