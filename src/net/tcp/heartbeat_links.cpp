#include "net/tcp/heartbeat_links.hpp"

#include <asio/post.hpp>
#include <asio/redirect_error.hpp>
#include <asio/use_awaitable.hpp>

#include "core/backoff.hpp"

namespace repliq::detail {

using asio::awaitable;

HeartbeatLinks::HeartbeatLinks(Network& network, Listener& listener, const Card& own)
    : network_(network), listener_(listener), own_(own) {
  network_.accept([this](ConnectionRef connection, Hello hello) {
    return read(std::move(connection), std::move(hello));
  });
}

HeartbeatLinks::LinkRef HeartbeatLinks::link_to(const Member& peer) {
  LinkRef& link = links_[peer.id];
  if (link) return link;
  link =
      std::make_shared<Link>(Link{peer, asio::steady_timer(network_.io(), Clock::time_point::max()),
                                  asio::ip::tcp::socket(network_.io())});
  // Not at once, as the listener may be holding its lock.
  asio::post(network_.io(), [this, link] { network_.spawn(write(link)); });
  return link;
}

void HeartbeatLinks::flush(const std::vector<Member>& peers) {
  for (const auto& [id, link] : links_) link->is_wanted = false;
  for (const Member& peer : peers) link_to(peer)->is_wanted = true;
  for (const auto& [id, link] : links_) link->wakeup.cancel();
}

void HeartbeatLinks::drop_lingering() {
  for (const auto& [id, link] : std::map(links_)) {
    if (std::exchange(link->lingers, !link->is_wanted) && !link->is_wanted) close(link);
  }
}

void HeartbeatLinks::close(const LinkRef& link) {
  if (std::exchange(link->is_closed, true)) return;
  std::error_code ignored;
  ignored = link->socket.close(ignored);
  for (const ConnectionRef& connection : {link->out, link->in}) {
    if (connection) connection->shut_down();
  }
  link->wakeup.cancel();
  links_.erase(link->peer.id);
  listener_.on_closed(link->peer.id);
}

/// A refusal means that the peer has gone. For anything else, its silence decides.
awaitable<void> HeartbeatLinks::connect(LinkRef link) {
  const Card card = decode<Card>(link->peer.card, largest_hello);
  const Address address{card.address, card.port};
  Hello hello;
  hello.protocol = protocol_version;
  hello.purpose = Purpose::heartbeats;
  hello.card = encode(own_);
  hello.group = link->peer.id;
  while (!link->is_closed) {
    try {
      awaitable<void> connecting = network_.connect(&link->socket, address);
      co_await std::move(connecting);
      link->out = network_.adopt(std::move(link->socket), false);
      awaitable<Reply> greeting = Network::greet(link->out, address, hello);
      const Reply reply = co_await std::move(greeting);
      if (reply.verdict != Verdict::accepted)
        fail(ErrorCode::mismatch, "another process listens at its address");
      co_return;
    } catch (const std::system_error& error) {
      if (error.code() == asio::error::connection_refused) throw;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::mismatch) throw;
    }
    co_await network_.sleep(std::chrono::milliseconds(20));
  }
}

awaitable<void> HeartbeatLinks::write(LinkRef link) {
  try {
    awaitable<void> connecting = connect(link);
    co_await std::move(connecting);
    for (std::error_code woken; !link->is_closed;) {
      if (std::optional<Message> message = listener_.next_for(link->peer.id)) {
        awaitable<void> writing = link->out->write_frame(std::move(*message));
        co_await std::move(writing);
      } else if (link->is_wanted) {
        co_await link->wakeup.async_wait(asio::redirect_error(asio::use_awaitable, woken));
      } else {
        close(link);
      }
    }
  } catch (const std::exception&) {
    // What the peer has said last, such as that this process is out, is still to be read.
    if (!link->in) close(link);
    if (link->out) link->out->shut_down();
  }
}

awaitable<void> HeartbeatLinks::read(ConnectionRef connection, Hello hello) {
  Reply reply;
  if (hello.protocol != protocol_version || hello.purpose != Purpose::heartbeats ||
      hello.group != own_.nonce)
    reply.verdict = Verdict::refused;
  awaitable<void> replying = connection->write_frame(encode(reply));
  co_await std::move(replying);
  if (reply.verdict != Verdict::accepted) co_return;

  const Member peer{decode<Card>(hello.card, largest_hello).nonce, hello.card};
  // Only the first message shows whether the peer is wanted.
  Message message = co_await connection->read_frame(largest_reply);
  const LinkRef link = link_to(peer);
  link->in = connection;
  try {
    while (!link->is_closed) {
      listener_.on_message(peer, message);
      message = co_await connection->read_frame(largest_reply);
    }
  } catch (const std::exception&) {
    close(link);
  }
}

}  // namespace repliq::detail
