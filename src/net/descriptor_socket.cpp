#include "net/descriptor_socket.hpp"

#include <array>
#include <cstddef>
#include <cstring>
#include <random>

#include <sys/socket.h>
#include <sys/un.h>

#include "core/fail.hpp"

namespace repliq::detail {
namespace {

constexpr int socket_flags = SOCK_CLOEXEC | SOCK_NONBLOCK;

void require(bool succeeded, std::string_view action) {
  if (!succeeded)
    fail(ErrorCode::other, "cannot {} a Unix socket: {}", action, system_error_text());
}

Descriptor open_socket() {
  Descriptor result(socket(AF_UNIX, SOCK_STREAM | socket_flags, 0));
  require(static_cast<bool>(result), "open");
  return result;
}

template <class Operation>
int with_address(std::string_view address, Operation operation, const Descriptor& socket) {
  sockaddr_un name{AF_UNIX, {}};
  const std::size_t length = address.copy(name.sun_path, sizeof name.sun_path);
  return operation(socket.get(), reinterpret_cast<const sockaddr*>(&name),
                   static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + length));
}

bool peer_is_our_user(const Descriptor& connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

/// A message of one int, with room for one descriptor.
struct Envelope {
  int sender = 0;
  iovec body{&sender, sizeof sender};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{nullptr, 0, &body, 1, control.data(), control.size(), 0};
};

}  // namespace

DescriptorSocket::DescriptorSocket() : socket_(open_socket()) {
  // Random, so that in another network namespace the same name is nobody's.
  std::random_device entropy;
  address_ = '\0' + fmt::format("repliq-{:x}{:x}{:x}", entropy(), entropy(), entropy());
  require(with_address(address_, ::bind, socket_) == 0, "bind");
  require(listen(socket_.get(), SOMAXCONN) == 0, "listen on");
}

void DescriptorSocket::send(std::string_view address, int sender, int file) {
  const Descriptor connection = open_socket();
  require(with_address(address, ::connect, connection) == 0, "connect to");
  if (!peer_is_our_user(connection)) fail(ErrorCode::other, "it runs as another user");

  Envelope envelope{sender};
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof file);
  std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  require(sendmsg(connection.get(), &envelope.header, MSG_NOSIGNAL) == sizeof sender, "write to");
}

std::optional<DescriptorSocket::Received> DescriptorSocket::receive() {
  while (const Descriptor connection{accept4(socket_.get(), nullptr, nullptr, socket_flags)}) {
    Envelope envelope;
    if (!peer_is_our_user(connection) ||
        recvmsg(connection.get(), &envelope.header, MSG_CMSG_CLOEXEC) != sizeof envelope.sender) {
      continue;
    }
    const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    Received received{envelope.sender, {}};
    std::memcpy(received.file.out(), CMSG_DATA(rights), sizeof(int));
    return received;
  }
  return std::nullopt;
}

}  // namespace repliq::detail
