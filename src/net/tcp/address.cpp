#include "net/tcp/address.hpp"

#include <charconv>
#include <cstring>
#include <memory>

#include <asio/io_context.hpp>
#include <asio/ip/udp.hpp>
#include <ifaddrs.h>
#include <net/if.h>

#include "core/fail.hpp"

namespace repliq::detail {

Address Address::parse(std::string_view text, std::uint16_t least_port) {
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view digits = colon != std::string_view::npos ? text.substr(colon + 1) : "";
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  std::uint16_t port = 0;
  const auto [rest, error] = std::from_chars(digits.begin(), digits.end(), port);
  if (host.empty() || error != std::errc() || rest != digits.end() || port < least_port ||
      host.find_first_of(bracketed ? "/ " : ":/ ") != std::string_view::npos)
    reject("the address {} is not HOST:PORT, with a port from {} to 65535", quote(text),
           least_port);
  return {std::string(host), port};
}

std::string Address::to_string() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

std::vector<Address> parse_addresses(std::string_view text) {
  std::vector<Address> addresses;
  for (std::size_t comma = 0; comma != std::string_view::npos; text.remove_prefix(comma + 1)) {
    comma = text.find(',');
    addresses.push_back(Address::parse(text.substr(0, comma)));
  }
  return addresses;
}

Binding bind_to_interface(const std::string& name) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0)
    fail(ErrorCode::transport, "cannot list the network interfaces: {}", system_error_text());
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family ||
          (entry->ifa_flags & IFF_UP) == 0)
        continue;
      const std::string_view own_name = entry->ifa_name;
      const bool leads_outside = (entry->ifa_flags & (IFF_LOOPBACK | IFF_RUNNING)) == IFF_RUNNING &&
                                 !own_name.starts_with("docker") && !own_name.starts_with("br-");
      if (name.empty() ? !leads_outside : name != own_name) continue;
      asio::ip::udp::endpoint place;
      std::memcpy(place.data(), entry->ifa_addr,
                  family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
      if (family == AF_INET6 && place.address().to_v6().is_link_local()) continue;
      return {place.address(), place.address().to_string()};
    }
  }
  if (name.empty()) fail(ErrorCode::transport, "no network interface leads to other machines");
  reject("REPLIQ_INTERFACE: there is no interface {} that is up and has an address", quote(name));
}

Binding bind_towards(const std::string& host) {
  using asio::ip::udp;
  asio::io_context io;
  std::error_code error = asio::error::host_not_found;
  for (const auto& entry : udp::resolver(io).resolve(host, "9", udp::resolver::numeric_service)) {
    const asio::ip::address target = entry.endpoint().address();
    if (target.is_unspecified()) return {target, bind_to_interface("").advertised, true};
    udp::socket probe(io);
    if (probe.open(entry.endpoint().protocol(), error)) continue;
    // Binding succeeds only if the target is one of this machine's own addresses.
    const bool is_own = !probe.bind({target, 0}, error);
    if (!is_own && probe.connect(entry.endpoint(), error)) continue;
    const asio::ip::address local = probe.local_endpoint().address();
    // Debian maps a machine's own name to the loopback, while other machines know its real address.
    const bool others_differ =
        local.is_loopback() && host != "localhost" && host != local.to_string();
    if (!others_differ) return {local, local.to_string(), is_own};
    return {udp::endpoint(entry.endpoint().protocol(), 0).address(), host, is_own};
  }
  throw std::system_error(error);
}

}  // namespace repliq::detail
