#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>

#include <asio/steady_timer.hpp>

#include "net/mesh.hpp"
#include "net/tcp/network.hpp"

namespace repliq::detail {

/// One connection of a mesh, with the transfers that wait for it. Only the network's thread uses
/// it.
class Link {
 public:
  struct Transfer {
    std::span<std::byte> bytes;
    std::uint64_t handle;
  };
  class Listener {
   public:
    virtual void on_message(int peer, std::shared_ptr<Message> text) = 0;
    virtual void on_finished(std::uint64_t handle) = 0;

   protected:
    ~Listener() = default;
  };
  /// What the other end is to this one.
  enum class Kind { server, relay, reader };

  Link(Network& network, Listener& listener, int peer, Kind kind)
      : network_(network), listener_(listener), peer_(peer), kind_(kind) {}

  void send(Transfer transfer, Tag tag);
  void receive(Transfer transfer);

  /// The socket of a call, and then the connection, which an early end must break off.
  asio::ip::tcp::socket& socket() noexcept { return socket_; }
  void use(ConnectionRef connection) { connection_ = std::move(connection); }
  /// Carries the transfers until the link ends. On return it touches none of their bytes.
  asio::awaitable<void> run();
  /// The first cause counts.
  void end(std::string cause, ErrorCode code = ErrorCode::transport);
  const std::optional<Mesh::Change>& ending() const noexcept { return ending_; }

  /// Lets `time` pass: sends a heartbeat, or ends the link. Says whether the peer has spoken.
  bool tick(std::chrono::milliseconds time, std::chrono::milliseconds lease);

 private:
  asio::awaitable<void> read();
  asio::awaitable<void> write();
  asio::awaitable<void> wait_for_room();
  static asio::awaitable<void> sleep_on(asio::steady_timer* wakeup);

  Network& network_;
  Listener& listener_;
  const int peer_;
  const Kind kind_;
  asio::ip::tcp::socket socket_{network_.io()};
  ConnectionRef connection_;
  std::optional<Mesh::Change> ending_;

  /// Messages overtake payload.
  std::deque<Transfer> messages_;
  std::deque<Transfer> payloads_;
  std::deque<Transfer> receives_;
  /// Each message that has been delivered, and not read yet, holds a copy.
  std::shared_ptr<char> backlog_ = std::make_shared<char>();
  asio::steady_timer reader_wakeup_{network_.io(), Clock::time_point::max()};
  asio::steady_timer writer_wakeup_{network_.io(), Clock::time_point::max()};
  bool has_writer_ = false;
  bool is_writing_ = false;
  bool is_paused_ = false;
  bool owes_heartbeat_ = false;

  // As of the last tick. Counting ticks keeps a pause of this process's own off the peer's account.
  std::uint64_t bytes_read_ = 0;
  std::uint64_t bytes_written_ = 0;
  std::chrono::milliseconds silent_{};
  std::chrono::milliseconds blocked_{};
};

}  // namespace repliq::detail
