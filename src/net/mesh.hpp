#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "net/endpoint.hpp"
#include "net/tcp/handshake.hpp"

namespace repliq::detail {

/// An endpoint whose peers come and go: a served store's followers, or a follower's server and
/// relays. It carries Tag::replication both ways, and Tag::fetched to the side that connected.
///
/// Each peer has one *link*, which is one connection. So a follower behind NAT needs no way in.
/// A link ends if its peer says nothing for a lease, or reads nothing for as long.
class Mesh : public Endpoint {
 public:
  /// How many numbers there are for callers, before the first comes round again.
  static constexpr int most_peers = 1 << 29;

  struct Setup {
    std::string token;
    /// Goes on this process's card.
    std::string name{};
    /// Whether to listen for other followers, at the address from which the server is reached.
    bool relays = false;
    /// The number of the first peer that connects. Those that this process calls stay below it.
    int first_caller = 0;
    /// These two run on the network's thread. The first says that there is news.
    std::function<void()> wake{};
    /// Answers a request for the store's status. Only a server has it.
    std::function<Message()> describe{};
  };

  /// A link has opened, or has ended.
  struct Change {
    int peer;
    /// The peer's, if it has opened.
    std::optional<Card> card{};
    /// Why it has ended. With `mismatch`, calling again will not help.
    ErrorCode code = ErrorCode::transport;
    std::string cause{};
    bool outstayed_lease = false;
  };

  virtual const Card& card() const noexcept = 0;
  /// Takes followers at HOST:PORT, where the port may be 0. Returns the address to give them.
  virtual std::string listen(std::string_view address) = 0;
  /// Takes followers that fetch from this process, on any port, as widely as a server that listens
  /// at `host` does. Its card then has the address.
  virtual void listen_like(const std::string& host) = 0;
  /// Opens a link to a server, or with its `nonce` to a relay. What is sent meanwhile waits for it.
  virtual void connect(int peer, std::string_view address, std::uint64_t nonce = 0) = 0;
  virtual void disconnect(int peer, std::string cause) = 0;
  virtual void set_lease(std::chrono::milliseconds lease) = 0;

  /// A link's opening comes before its first message. Each link ends once, opened or not.
  virtual std::vector<Change> take_changes() = 0;
  /// After a link's end: finishes its requests, whose bytes have not come, and frees its number.
  virtual void release(int peer) = 0;
  virtual Clock::duration silence_of(int peer) const = 0;
};

inline constexpr std::chrono::milliseconds default_lease = std::chrono::seconds(10);

std::unique_ptr<Mesh> make_mesh(Mesh::Setup setup);

/// The HOST of HOST:PORT, where the port may be 0.
std::string host_of(std::string_view address);
/// HOST:PORT, or nothing if the card's process does not listen.
std::string address_on(const Card& card);
/// Whether only processes on the same node can reach that address.
bool listens_on_loopback(const Card& card);

/// What a server's `describe` gives. Throws if that has not come within `timeout`.
Message ask_for_status(std::string_view address, const std::string& token,
                       std::chrono::milliseconds timeout);

}  // namespace repliq::detail
