#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/export.hpp>

// The server's side of following: the options of Store::serve, and what it reports.
namespace repliq {

struct ServeOptions {
  /// The secret that admits followers. By default it is that of the context's options, or else
  /// REPLIQ_TOKEN, or else the text of REPLIQ_TOKEN_FILE.
  std::optional<std::string> token{};
  /// A follower that says nothing, or reads nothing, for this long is evicted. From 100 ms to a
  /// day.
  std::chrono::milliseconds lease = std::chrono::seconds(10);
  /// The most that followers may pin of old versions. Past it, such versions are evicted, and
  /// commits go ahead. By default it is four times the store's size, and at least 64 MiB.
  std::optional<std::size_t> pin_limit{};
};

inline constexpr std::size_t longest_follower_name = 256;

/// One follower, as its server knows it. Versions are the server's.
struct FollowerStatus {
  /// New for each connection.
  std::uint64_t id = 0;
  std::string name{};
  /// The newest version that it has heard of.
  std::uint64_t version = 0;
  /// How many versions `fetched_version` is behind the server's.
  std::uint64_t lag = 0;
  /// The newest that it has fetched from, or has in full. 0 if there is none.
  std::uint64_t fetched_version = 0;
  /// The versions that it pins, and does not have in full.
  std::size_t pins = 0;
  /// Payload over the network: from the server on this connection, from anyone since it started,
  /// and to other followers.
  std::uint64_t bytes_from_server = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t bytes_relayed = 0;
  /// Since its last sign of life. One that is well gives eight in a lease, and one a second at
  /// least.
  double seconds_silent = 0;
};

struct ServerStatus {
  std::string store{};
  std::string address{};
  /// The newest version, and its arrays.
  std::uint64_t version = 0;
  std::size_t arrays = 0;
  std::size_t bytes = 0;
  /// The memory that only followers' pins hold.
  std::size_t pinned_bytes = 0;
  /// Since it began to serve: the payload for all followers, and how often one has outstayed its
  /// lease or has lost a pin to the limit.
  std::uint64_t bytes_sent = 0;
  std::uint64_t evictions = 0;
  std::vector<FollowerStatus> followers{};
  /// Why the server gets no new versions, or empty: its job has failed, or it is a follower that is
  /// cut off.
  std::string fault{};
};

/// Asks the server at HOST:PORT, with `token` or else that of the variables. Needs no context.
REPLIQ_API ServerStatus ask_status(std::string_view address,
                                   const std::optional<std::string>& token = {},
                                   std::chrono::milliseconds timeout = std::chrono::seconds(10));

/// One line, with the same names.
REPLIQ_API std::string to_json(const ServerStatus& status);
/// The same figures in Prometheus's text format.
REPLIQ_API std::string to_prometheus(const ServerStatus& status);

}  // namespace repliq
