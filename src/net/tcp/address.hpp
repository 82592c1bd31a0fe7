#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <asio/ip/address.hpp>

namespace repliq::detail {

struct Address {
  /// A name, or a numeric address.
  std::string host;
  std::uint16_t port = 0;

  /// Reads HOST:PORT, with an IPv6 host in brackets. Throws if it is not that. Only a
  /// listener may leave the port to the system, with 0.
  static Address parse(std::string_view text, std::uint16_t least_port = 1);
  std::string to_string() const;
};

/// Reads one or more, with commas between them.
std::vector<Address> parse_addresses(std::string_view text);

/// Where a rank listens, and the host under which the others are to reach it there.
struct Binding {
  asio::ip::address local;
  std::string advertised;
  /// Whether the host that it was asked for is this machine.
  bool is_own = false;
};

/// The address of a network interface: the one named, or else the first that leads off the machine.
Binding bind_to_interface(const std::string& name);
/// The address from which this machine reaches `host`. It sends nothing there. Throws a
/// std::system_error if the name is unknown, or there is no route.
Binding bind_towards(const std::string& host);

}  // namespace repliq::detail
