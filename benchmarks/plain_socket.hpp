#pragma once

#include <cstddef>
#include <span>

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness.hpp"

namespace bench {

/// A TCP connection without TLS between two ranks on virtual hosts, the first of which is host1.
class PlainSocket {
 public:
  /// Collective.
  PlainSocket() {
    addrinfo* place = nullptr;
    require(ranks() == 2 && getaddrinfo("host1", "7000", nullptr, &place) == 0,
            "two virtual hosts");
    const int own = socket(place->ai_family, SOCK_STREAM, 0);
    if (rank() == 0)
      require(bind(own, place->ai_addr, place->ai_addrlen) == 0 && listen(own, 1) == 0, "a port");
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank() == 1) require(connect(own, place->ai_addr, place->ai_addrlen) == 0, "a connection");
    freeaddrinfo(place);
    peer_ = rank() == 0 ? accept(own, nullptr, nullptr) : own;
  }

  /// Rank 0 sends its `bytes`, and rank 1 receives them in its own.
  void move(std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t moved = rank() == 0 ? write(peer_, bytes.data(), bytes.size())
                                        : read(peer_, bytes.data(), bytes.size());
      require(moved > 0, "the socket to work");
      bytes = bytes.subspan(moved);
    }
  }

 private:
  int peer_;
};

}  // namespace bench
