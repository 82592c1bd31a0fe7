#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include <asio/steady_timer.hpp>

#include "net/membership/view.hpp"
#include "net/tcp/network.hpp"

namespace repliq::detail {

/// The connections over which a Membership talks: one to each peer, and one from it. A link that
/// has closed is never made again. Only the network's thread uses it.
class HeartbeatLinks {
 public:
  class Listener {
   public:
    /// What is to be sent to that peer now, if anything.
    virtual std::optional<Message> next_for(ProcessId peer) = 0;
    /// If it throws, the link closes.
    virtual void on_message(const Member& from, const Message& message) = 0;
    /// Comes after the peer's last message.
    virtual void on_closed(ProcessId peer) = 0;

   protected:
    ~Listener() = default;
  };

  /// `network` listens where `own` says.
  HeartbeatLinks(Network& network, Listener& listener, const Card& own);

  /// Keeps links to those peers, and asks for what is to be sent. Any other peer gets what is left
  /// for it, and is then cut off.
  void flush(const std::vector<Member>& peers);
  /// Cuts off the peers that were to be at the last call too.
  void drop_lingering();
  bool is_empty() const noexcept { return links_.empty(); }

 private:
  struct Link {
    Member peer;
    asio::steady_timer wakeup;
    asio::ip::tcp::socket socket;
    ConnectionRef out{};
    ConnectionRef in{};
    bool is_wanted = true;
    bool lingers = false;
    bool is_closed = false;
  };
  using LinkRef = std::shared_ptr<Link>;

  LinkRef link_to(const Member& peer);
  void close(const LinkRef& link);
  asio::awaitable<void> connect(LinkRef link);
  asio::awaitable<void> write(LinkRef link);
  asio::awaitable<void> read(ConnectionRef connection, Hello hello);

  Network& network_;
  Listener& listener_;
  const Card own_;
  std::map<ProcessId, LinkRef> links_;
};

}  // namespace repliq::detail
