#include "net/tcp/handshake.hpp"

#include <filesystem>
#include <fstream>

#include <asio/ip/host_name.hpp>

#include "core/random.hpp"

namespace repliq::detail {

Card introduce_this_process(std::uint32_t protocol) {
  Card card;
  card.protocol = protocol;
  card.nonce = unique_number();
  card.host_name = asio::ip::host_name();
  // Ranks can pass each other shared memory only within one kernel and one network namespace.
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code absent;
  card.node_key = fmt::format("{} {} {}", card.host_name, boot,
                              std::filesystem::read_symlink("/proc/self/ns/net", absent).native());
  return card;
}

}  // namespace repliq::detail
